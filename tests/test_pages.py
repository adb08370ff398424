from loadstone.pages import render


def test_text_stays_text_and_loses_its_secrets(tmp_path):
    template = tmp_path / "page.html"
    template.write_text(
        '{% extends "base.html" %}{% block body %}{{ text }}|{{ 1234 | thousands }}{% endblock %}'
    )
    page = render(template, title="<b>", text="<script>\x1b https://ann:hunter2@host/ /home/ann/data")
    assert "<h1>&lt;b&gt;</h1>" in page and "&lt;script&gt;\\x1b https://***@host/ ~/data|1,234" in page
