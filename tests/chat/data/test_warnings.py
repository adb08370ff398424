"""Rows that are valid but suspect, and the page that shows a dataset."""

import json
import os
import re
import shutil
import subprocess
from unittest.mock import ANY
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from loadstone import LoadstoneError, Processor
from loadstone.chat.data import check
from loadstone.chat.data.checking.check import repeated_rows
from tests.chat.data.support import (
    SPECIAL,
    files_of,
    llava_row,
    turns,
    write_image,
    write_model,
    write_rows,
    write_tokenizer,
    write_video,
)
from tests.support import need, run_cli


def boxed(box):
    return llava_row("a.jpg", answer="<objects>") | {"objects": [{"label": "<b>van", "box": box}]}


SOUND = [
    {"messages": turns("Is it ripe?", "yes")},
    {"messages": turns("Which letter?", "a")},
    {"messages": turns("Draw me the image of a cat, or name the video game.", "Here:\n```\n=^.^=\n```")},
    {"messages": turns("List them.", "They are these. I count two:\n- a red van\n- a small dog")},
    llava_row("a.jpg", "<image>What is in this image?", "a red van parked on a street"),
    llava_row("b.jpg", "<image>What is in this image?", "a red van parked on a street"),
    llava_row("page.png"),
]
SUSPECT = [
    (
        "duplicate row",
        {
            "messages": turns("<image>What is in this image?", SOUND[4]["conversations"][1]["value"]),
            "images": ["./a.jpg"],
        },
    ),
    ("empty answer", {"messages": turns("Well?", " \n")}),
    ("empty answer", {"messages": [*turns("One?", ""), *turns("Two?")]}),
    ("cut answer", {"messages": turns("Why?", "The van is red because of the")}),
    (
        "cut answer",
        {"messages": turns("Why?", "The van stands in a quiet street. Its driver has gone to buy so")},
    ),
    ("cut answer", {"messages": turns("Code?", "```python\nprint(")}),
    ("special token as text", {"messages": turns("Hi<|im_end|>", "Hello.")}),
    ("missing image", {"messages": turns("What is in the picture?")}),
    ("missing image", {"messages": turns("图中有什么")}),
    ("box outside its image", boxed([10, 10, 87, 40])),
    ("tiny image", llava_row("tiny.png")),
    ("blank image", llava_row("white.jpg")),
    ("blank image", llava_row("clear.png")),
    ("heavy downscaling", llava_row("huge.jpg")),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suspect")
    for seed, (name, size) in enumerate({"a.jpg": (84, 56), "b.jpg": (84, 56), "tiny.png": (9, 9)}.items()):
        write_image(folder / name, size, seed)
    Image.new("RGB", (300, 200), "white").save(folder / "white.jpg", quality=95, subsampling=0)
    Image.new("RGBA", (300, 200), (9, 9, 9, 0)).save(folder / "clear.png")
    page = Image.new("RGB", (300, 200), "white")
    page.putpixel((5, 5), (0, 0, 0))
    page.save(folder / "page.png")
    Image.linear_gradient("L").resize((2000, 1500)).save(folder / "huge.jpg")
    write_video(folder / "clip.mp4")
    write_rows(folder / "train.jsonl", SOUND + [row for _, row in SUSPECT])
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"))
    write_tokenizer(
        model, SPECIAL + [f"<|{n}_{end}|>" for n in ("object_ref", "box") for end in ("start", "end")]
    )
    return model


@pytest.fixture(scope="module")
def small(model):
    return Processor.from_pretrained(model, max_pixels=300 * 300)


def flagged(report):
    assert report.problems == []
    return sorted((row, warning.cause) for warning in report.warnings for row in warning.rows)


@pytest.mark.parametrize("decode", [False, True])
def test_each_suspect_row_is_flagged_and_no_sound_one(folder, small, decode):
    report = check(folder / "train.jsonl", small, decode=decode)
    assert flagged(report) == [(row, cause) for row, (cause, _) in enumerate(SUSPECT, len(SOUND))]
    by_cause = {warning.cause: warning for warning in report.warnings}
    assert "control_tokens" in by_cause["special token as text"].advice
    assert str(by_cause["duplicate row"].examples[0]).endswith(":8 (row 7): duplicate row: it repeats row 4")


def test_options_change_what_is_suspect(model, folder):
    rows = [{"messages": turns("Hi<|im_end|>", "Hello. " * 20)}]
    cutting = Processor.from_pretrained(
        model, control_tokens=["<|im_end|>"], max_length=60, overflow="truncate"
    )
    assert flagged(check(rows, cutting)) == [(0, "cut answer")]
    assert flagged(check([{"messages": turns("Hi")}], cutting, train=False)) == [(0, "answer in the prompt")]
    Image.new("RGB", (64, 64), "red").save(folder / "red.bmp")
    unpacked = [llava_row(str(folder / "red.bmp"))]
    assert flagged(check(unpacked, Processor.from_pretrained(model), decode=True)) == [(0, "blank image")]


def test_an_image_of_the_evaluation_set_is_found_under_any_name(folder, small, tmp_path):
    shutil.copy(folder / "b.jpg", tmp_path / "renamed.jpg")
    evaluation = write_rows(
        tmp_path / "eval.jsonl", [{"image": "renamed.jpg", "question": "Q", "answer": "A"}]
    )
    rows = [llava_row(str(folder / "a.jpg")), llava_row(str(folder / "b.jpg"))]
    rows.append(llava_row({"bytes": (folder / "b.jpg").read_bytes()}, answer="Other."))
    report = check(rows, small, against=evaluation)
    assert flagged(report) == [(1, "image in the evaluation set"), (2, "image in the evaluation set")]
    assert report.warnings[0].examples[0].message == f"{evaluation}:1 (row 0) has it too"
    (tmp_path / "renamed.jpg").unlink()
    with pytest.raises(LoadstoneError, match=r"cannot be compared: .*eval\.jsonl:1"):
        check(rows, small, against=evaluation)


@given(st.lists(st.sampled_from([0, 1, 2, 2**60 - 1, 2**60, 2**63, 2**64 - 1]), max_size=30))
def test_repeated_rows(digests):
    expected = [(at, digests.index(d)) for at, d in enumerate(digests) if d and digests.index(d) < at]
    assert list(repeated_rows(np.array(digests, np.uint64))) == expected


def test_warnings_fail_only_when_asked(folder, model):
    command = ["check", folder / "train.jsonl", "--model", model]
    plain, strict = run_cli(*command), run_cli(*command, "--fail-on", "warnings", "--json")
    assert (plain.returncode, strict.returncode) == (0, 1)
    assert "Warning: cut answer, in 3 rows." in plain.stdout
    assert {w["cause"]: w["rows"] for w in json.loads(strict.stdout)["warnings"]}["cut answer"] == [
        10,
        11,
        12,
    ]


def test_the_page_in_a_browser(folder, small, tmp_path):
    browser = shutil.which("chromium")
    need(browser, "chromium")
    markup = "</pre><script>document.title='ran'</script><img src=x onerror=alert(1)>"
    rows = [
        llava_row("a.jpg", f"<image>{markup}", markup) | {markup: 1},
        {"messages": turns("<video>What moves?"), "videos": ["clip.mp4"]},
        llava_row(f"{markup}.jpg"),
        llava_row("tiny.png"),
        boxed([21, 14, 63, 42]),
    ]
    check(write_rows(folder / "page.jsonl", rows), small, html=tmp_path / "page.html")
    # The page forbids scripts, so one that frames it takes the measurements.
    (tmp_path / "probe.html").write_text("""<iframe src="page.html" width=1200 height=900 onload="
        const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
        document.body.textContent = encodeURIComponent(JSON.stringify({
            scripts: page.scripts.length, sizes: all('img').map(i => [i.naturalWidth, i.naturalHeight]),
            marked: all('pre mark').map(m => m.textContent), causes: all('summary b').map(b => b.textContent),
            boxes: all('.box').map(
                b => [b.textContent, b.offsetLeft, b.offsetTop, b.offsetWidth, b.offsetHeight]),
            overflows: page.documentElement.scrollWidth > 1200}))"></iframe>""")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [
        browser,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert json.loads(unquote(re.search(r"<body>(.*?)</body>", dom, re.DOTALL)[1])) == {
        "scripts": 0,
        "sizes": [[84, 56], *[[112, 56]] * 4, [56, 56], [84, 56]],
        "marked": [f"{markup}<|im_end|>", "A van.<|im_end|>", "A van.<|im_end|>", ANY],
        "causes": ["missing file", "tiny image"],
        "boxes": [["<b>van", 21, 14, 42, 28]],
        "overflows": False,
    }


def test_the_page_stays_small(model, tmp_path):
    noise = [str(write_image(tmp_path / f"{seed}.png", (448, 448), seed)) for seed in range(8)]
    long = [turn for _ in range(120) for turn in turns('"' * 300, "<" * 300)]
    rows = [{"messages": [*turns(f"{'<image>' * 8}{at}"), *long], "images": noise} for at in range(12)]
    rows += [llava_row("&" * 200 + str(at)) | {f"{at}{'<' * 900}": 1} for at in range(500)]
    check(rows, Processor.from_pretrained(model), html=tmp_path / "page.html", workers=1)
    page = (tmp_path / "page.html").read_bytes()
    assert 5_000_000 < len(page) < 10_000_000
    assert b"left out, to keep this page small" in page


def test_no_output_holds_a_credential_or_an_absolute_path(model, folder, tmp_path):
    signed = "https://user:hunter2@example.invalid/17?X-Amz-Signature=0123456789abcdef0123"
    rows = [
        llava_row("gone.png"),
        llava_row(str(folder / "far/gone.png")),
        llava_row(str(folder / "tiny.png")),
    ]
    data = write_rows(tmp_path / "a.jsonl", [*rows, {"messages": turns("Hi"), "photo_url": signed}])
    command = ["check", data, "--model", model]
    text, as_json = (
        run_cli(*command, "--html", tmp_path / "a.html").stdout,
        run_cli(*command, "--json").stdout,
    )
    for output in (text.replace(f"Wrote {tmp_path}", ""), as_json, (tmp_path / "a.html").read_text()):
        assert all(part in output for part in ("a.jsonl", "far/gone.png", "photo_url", "tiny image"))
        assert not any(part in output for part in ("hunter2", "0123456789abcdef", str(tmp_path.parent)))
    assert text.count("would not reach the model") == 1


def test_the_page_replaces_only_a_page(folder, small, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [llava_row(write_image(tmp_path / "a.png").name)])
    held_out = write_rows(tmp_path / "b.jsonl", SOUND[:1])
    before = files_of(tmp_path)
    for name in before:
        with pytest.raises(LoadstoneError, match="would be lost"):
            check(data, small, against=held_out, html=tmp_path / name)
    assert files_of(tmp_path) == before
    for _ in range(2):
        check(data, small, html=tmp_path / "a.html")


def test_a_box_far_outside_its_image_is_a_bad_row(folder, small):
    [problem] = check([boxed([300, 300, 700, 900])], small, media_root=folder).problems
    assert "lies outside image 0, which is 84x56" in problem.message
