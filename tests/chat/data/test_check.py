"""`check`, from Python and from the command line."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from loadstone import ChatDataset, Processor
from loadstone.chat.data import PackedDataset, check
from loadstone.chat.data.checking.report import padding_waste
from tests.chat.data.support import llava_row, turns, write_image, write_rows
from tests.support import run_cli, run_python

CAUSES = [
    "missing file",
    "damaged file",
    "placeholder mismatch",
    "too long",
    "nothing to learn",
    "extreme aspect ratio",
    "bad row",
]


@pytest.fixture
def mixed(tmp_path):
    """A good row, a row for each of `CAUSES`, and an image that only decoding finds cut off."""
    whole = write_image(tmp_path / "a.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2] + b"\xff\xd9")
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    write_image(tmp_path / "strip.png", (2010, 10))
    rows = [
        llava_row("a.jpg"),
        llava_row("gone\x1b[2J.jpg"),
        llava_row("page.jpg"),
        llava_row("a.jpg", "<image><image>"),
        llava_row("a.jpg", answer="Long. " * 100),
        {"messages": turns("Unanswered?")[:1]},
        llava_row("strip.png"),
        {"caption": "A van."},
        llava_row("cut.jpg"),
    ]
    return write_rows(tmp_path / "train.jsonl", rows)


def test_each_bad_row_is_named_by_line_and_cause(mixed, model):
    processor = Processor.from_pretrained(model, max_length=256)
    expected = [(line, line - 1, cause) for line, cause in enumerate(CAUSES, start=2)]
    assert [(p.line, p.row, p.cause) for p in check(mixed, processor).problems] == expected
    decoded = check(mixed, processor, decode=True).problems
    assert [(p.line, p.row, p.cause) for p in decoded] == [*expected, (9, 8, "damaged file")]


def test_the_totals_are_those_of_the_real_samples(data, model):
    processor = Processor.from_pretrained(model, max_length=512)
    dataset = ChatDataset(data, processor)
    samples, summary = list(dataset), check(data, processor).summary()
    sizes = [len(sample["input_ids"]) for sample in samples]
    vision = sum(int((sample["mm_token_type_ids"] > 0).sum()) for sample in samples)
    supervised = sum(int((sample["labels"] != -100).sum()) for sample in samples)
    assert summary["tokens"] == {
        "total": sum(sizes),
        "text": sum(sizes) - vision,
        "vision": vision,
        "supervised": supervised,
    }
    assert summary["images"] == sum(len(sample.get("image_grid_thw", ())) for sample in samples)
    assert summary["videos"] == 3
    for name, percent in {"min": 0, "median": 50, "p90": 90, "max": 100}.items():
        assert summary["lengths"][name] == np.percentile(sizes, percent, method="inverted_cdf")
    assert summary["waste"]["packed"] == pytest.approx(1 - PackedDataset(dataset).fill)
    assert summary["waste"]["padded_to_max_length"] == pytest.approx(1 - np.mean(sizes) / 512)


def test_the_padding_estimate_is_the_mean_over_all_batches():
    sizes = [3, 3, 8, 20, 21, 50]
    longest = np.mean([max(batch) for batch in itertools.combinations(sizes, 4)])
    assert padding_waste(Counter(sizes), 4) == pytest.approx(1 - np.mean(sizes) / longest)


def test_shortened_rows_are_counted(mixed, model):
    processor = Processor.from_pretrained(model, max_length=256, overflow="truncate")
    assert check(mixed, processor).summary()["shortened_rows"] == 1


def test_the_report_does_not_depend_on_the_workers(mixed, processor):
    mixed.write_text(mixed.read_text() * 10)
    assert check(mixed, processor, decode=True, workers=3) == check(mixed, processor, decode=True, workers=1)


def test_the_command_reports_and_exits_1(mixed, model):
    result = run_cli("check", mixed.name, "--model", model, "--max-length", 256, cwd=mixed.parent)
    assert (result.returncode, result.stderr) == (1, "")
    for line, cause in enumerate(CAUSES, start=2):
        assert f"train.jsonl:{line} (row {line - 1}): {cause}: " in result.stdout
    for words in ("median", "supervised", "padded to 256", "packed into 1 row", "9 rows: 2 good, 7 bad"):
        assert words in result.stdout
    assert "\x1b" not in result.stdout


def test_the_command_passes_good_data_with_any_processor_option(data, model):
    result = run_cli(
        "check", data, "-m", model, "--json", "--set", "pad=true", "--limit", "max_image_pixels=99999"
    )
    assert result.returncode == 0
    assert json.loads(result.stdout) == check(data, Processor.from_pretrained(model, pad=True)).summary()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "padd=true"], "a name from"),
        (["--address", "auto"], "--engine ray"),
        (["--save-images", "x"], "--show ROW"),
        (["--show", "24"], "from 0 to 23"),
    ],
)
def test_unusable_arguments_exit_2(data, model, arguments, words):
    result = run_cli("check", data, "--model", model, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_show_marks_what_is_learned_and_writes_the_images(tmp_path, model, processor):
    source = write_image(tmp_path / "a.png", (100, 60))
    data = write_rows(
        tmp_path / "a.jsonl", [llava_row("gone.png"), llava_row("a.png", "<image>\x1b[2J?", "货车.")]
    )
    result = run_cli(
        "check", data, "--model", model, "--show", 1, "--save-images", tmp_path / "seen", encoding="utf-8"
    )
    assert result.returncode == 0
    assert "100x60 -> 112x56, 8 tokens" in result.stdout
    assert (
        "{<|image_pad|> x 8}<|vision_end|>\\x1b[2J?<|im_end|>\n<|im_start|>assistant\n[[货车.<|im_end|>]]"
        in result.stdout
    )
    [expected] = processor.resize(processor.plan(turns([{"type": "image", "image": source}]))).pixels
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "seen" / "row1-image0.png")), expected[0])
    bad = run_cli("check", data, "--model", model, "--show", 0, "--json")
    assert (bad.returncode, json.loads(bad.stdout)["problems"][0]["cause"]) == (1, "missing file")


def test_checking_json_imports_no_torch_and_no_ray(data, model):
    code = (
        "import sys, loadstone; from loadstone.chat.data import check;"
        "check(sys.argv[1], loadstone.Processor.from_pretrained(sys.argv[2]));"
        "print({'torch', 'transformers', 'ray'} & set(sys.modules))"
    )
    assert run_python("-c", code, data, model).stdout == "set()\n"
