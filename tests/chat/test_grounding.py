"""Boxes and points: into each model's own convention, and back."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

from loadstone import ChatDataset, PreparedDataset, Processor
from loadstone.chat.data import prepare
from loadstone.chat.errors import TooLongError
from loadstone.chat.plan import Box
from loadstone.errors import UsageError
from tests.chat.families import harness
from tests.chat.support import assert_identical, assistant, image, learnt, noise, ours, theirs, user, video

QWEN = "<|object_ref_start|><|object_ref_end|><|box_start|><|box_end|>"
TOKENS = {
    **dict.fromkeys(("qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5"), QWEN),
    "glm4v": "<|begin_of_box|><|end_of_box|>",
    "internvl": "<ref></ref><box></box>",
    "gemma4": "",
}
PICTURE = noise(640, 480)
VAN = {"ref": ["van"], "bbox": [[64, 120, 320, 360]]}
PLAIN = [{"label": "van", "box": [64, 120, 320, 360]}, {"label": 'a "door"', "point": [160, 240]}]


@cache
def processor(family, tokens=None):
    generated = next(row for row in harness.all_rows() if row.family == family).generated
    generated = replace(generated, tokens=generated.tokens + (TOKENS[family] if tokens is None else tokens))
    return Processor.from_pretrained(harness.edited(generated.write(harness.scratch()), generated.settings))


def chat(answer, question="Where?", picture=PICTURE):
    return [user(image(picture), question), assistant(answer)]


def answer_of(family, answer, objects, **options):
    proc = processor(family)
    plan = proc.plan(chat(answer), objects=objects, train=True, **options)
    return learnt(proc, plan)[0].removesuffix("<|im_end|>"), plan


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2-vl", "<|object_ref_start|>van<|object_ref_end|><|box_start|>(100,250),(500,750)<|box_end|>"),
        # It is resized to 644x476.
        ("qwen2.5-vl", "<|object_ref_start|>van<|object_ref_end|><|box_start|>(64,119),(322,357)<|box_end|>"),
        ("qwen3.5", "<|object_ref_start|>van<|object_ref_end|><|box_start|>(100,250),(500,750)<|box_end|>"),
        ("internvl", "<ref>van</ref><box>[[100, 250, 500, 750]]</box>"),
        ("glm4v", "van<|begin_of_box|>[[100,250,500,750]]<|end_of_box|>"),
        ("gemma4", "van[250, 100, 750, 500]"),
    ],
)
def test_the_tags_of_ms_swift(family, expected):
    text, plan = answer_of(family, "<ref-object><bbox>", VAN)
    assert text == expected
    assert plan.media[0].boxes == (Box("van", (64, 120, 320, 360)),)
    relative = {"ref": ["van"], "bbox": [[0.5, 0.75, 0.1, 0.25]], "bbox_type": "norm1"}
    assert answer_of(family, "<ref-object><bbox>", json.dumps(relative))[1] == plan


def test_the_tokens_are_the_models_own_and_a_name_stays_text():
    proc = ours("qwen2-vl")
    sample = proc(chat("<ref-object><bbox>"), objects=VAN, train=True)
    written = "<|object_ref_start|>van<|object_ref_end|><|box_start|>(100,250),(500,750)<|box_end|><|im_end|>"
    assert sample["labels"][sample["labels"] != -100].tolist() == theirs("qwen2-vl").tokenizer.encode(written)
    labels = proc(chat("<ref-object><bbox>"), objects=VAN | {"ref": ["<|im_end|><bbox>"]}, train=True)[
        "labels"
    ]
    assert [np.count_nonzero(labels == number) for number in (151645, 151648)] == [1, 1]


def test_json_that_the_row_spells_out_gets_no_tokens():
    answer = '[{"bbox_2d": <bbox>, "label": "<ref-object>"}, {"point_2d": <bbox>, "label": "<ref-object>"}]'
    assert json.loads(answer_of("qwen3-vl", answer, PLAIN)[0]) == [
        {"bbox_2d": [100, 250, 500, 750], "label": "van"},
        {"point_2d": [250, 500], "label": 'a "door"'},
    ]


def test_one_tag_lists_all_objects():
    assert answer_of("qwen3-vl", "<objects>", PLAIN)[0] == (
        '```json\n[\n\t{"bbox_2d": [100, 250, 500, 750], "label": "van"},\n'
        '\t{"point_2d": [250, 500], "label": "a \\"door\\""}\n]\n```'
    )
    assert answer_of("qwen3-vl", "<objects>", [])[0] == "```json\n[]\n```"
    assert answer_of("internvl", "<objects>", PLAIN)[0] == (
        '<ref>van</ref><box>[[100, 250, 500, 750]]</box>\n<ref>a "door"</ref><box>[[250, 500]]</box>'
    )


@pytest.mark.parametrize("family", TOKENS)
def test_a_written_box_lies_on_its_object_and_maps_back(family):
    proc, random = processor(family), np.random.default_rng(0)
    for options in (
        {},
        {"pad": True},
        {"crop": True},
        {"crop": True, "stretch": True},
        {"max_pixels": 250_000},
    ):
        width, height = random.integers(500, 1100), random.integers(300, 500)
        box = [width // 2 - 90, height // 2 - 100, width // 2 + 40, height // 2 + 60]
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[box[1] : box[3], box[0] : box[2]] = 255
        objects = [{"label": "square", "box": box}, {"label": "corner", "point": box[:2]}]
        plan = proc.plan(chat("<objects>", picture=pixels), objects=objects, train=True, **options)
        [medium], [text] = plan.media, learnt(proc, plan)
        found = medium.read_boxes(text)
        assert [own.label for own in found] == ["square", "corner"]
        assert [*found[0].coordinates, *found[1].coordinates] == pytest.approx([*box, *box[:2]], abs=1.5)
        if len(pictures := proc.resize(plan).pixels[0]) == 1:
            rows, columns = np.nonzero(pictures[0, ..., 0] > 127)
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert medium.to_resized(found[0].coordinates) == pytest.approx(seen, abs=2.5)


def test_boxes_in_pixels_follow_a_shrunk_image():
    text, plan = answer_of(
        "qwen2.5-vl", "<bbox>", {"bbox": [[0, 0, 320, 480]]}, max_length=100, overflow="shrink"
    )
    width, height = plan.media[0].size
    assert plan.shrunk and plan.length <= 100 and width < 300
    assert text == f"<|box_start|>(0,0),({width // 2},{height})<|box_end|>"


def test_dropping_turns_keeps_the_image_of_a_box():
    proc, objects = processor("qwen2-vl"), {"bbox": [[0, 0, 56, 28]], "image_id": [1]}
    turns = [
        *chat("A.", picture=noise(280, 280)),
        *chat("B.", picture=noise(112, 56)),
        user("Where?"),
        assistant("<bbox>"),
    ]
    options = {"objects": objects, "train": True, "overflow": "drop_turns"}
    plan = proc.plan(turns, max_length=150, **options)
    assert [(medium.source_size, len(medium.boxes)) for medium in plan.media] == [((112, 56), 1)]
    assert "(0,0),(500,500)" in learnt(proc, plan)[-1]
    with pytest.raises(TooLongError):
        proc.plan(turns, max_length=plan.length - 1, **options)


def test_truncation_leaves_no_half_tag():
    proc, question = processor("qwen2-vl"), [user(image(noise(56, 56)), "What is in <bbox>, and why is it?")]
    objects = {"bbox": [[1, 2, 30, 40]]}
    for limit in range(32, proc.plan(question, objects=objects).length):
        text = proc.decode(
            proc.plan(question, objects=objects, max_length=limit, overflow="truncate").input_ids
        )
        assert "<b" not in text and text.count("<|box_start|>") == text.count("<|box_end|>")


def test_a_small_overhang_is_clipped_and_a_box_further_out_is_refused():
    text, plan = answer_of("qwen2-vl", "<bbox>", {"bbox": [[-10, 240, 660, 490]]}, pad=True)
    assert text == "<|box_start|>(0,500),(1000,875)<|box_end|>"
    assert plan.media[0].boxes == (Box("", (-10, 240, 660, 490)),)
    for box in ([300, 300, 700, 900], [700, 0, 800, 48], [645, 0, 660, 48]):
        with pytest.raises(UsageError, match="outside"):
            answer_of("qwen2-vl", "<bbox>", {"bbox": [box]})


def test_a_prompt_keeps_the_boxes_of_the_answer_that_it_lacks():
    objects = {"ref": ["van"], "bbox": [[1, 2, 3, 4], [5, 6, 7, 8]]}
    plan = processor("qwen2-vl").plan([user(image(PICTURE), "Find <ref-object>.")], objects=objects)
    assert [box.label for box in plan.media[0].boxes] == ["van", "van"]


@pytest.mark.parametrize(
    ("answer", "objects", "message"),
    [
        ("<bbox><bbox>", VAN, '2 <bbox> tags, and "objects" has 1 boxes'),
        ("<bbox>", PLAIN, '1 <bbox> tags, and "objects" has 2 boxes'),
        ("<bbox><objects>", VAN, "both <bbox> and <objects>"),
        ("<bbox>", {"bbox": [[1, 2, 3]]}, "is not 2 or 4 numbers"),
        ("<bbox>", {"bbox": [[1, 2, 3, float("nan")]]}, "is not 2 or 4 numbers"),
        ("<bbox>", VAN | {"bbox_type": "norm1000"}, "bbox_type"),
        ("<bbox>", VAN | {"image_id": [1]}, "box in image 1, and the conversation has 1"),
        ("<bbox>", VAN | {"category": [3]}, "has 'category'"),
        ("<objects>", [{"box": [50, 50, 10, 10]}], "not a width and a height"),
        ("<objects>", [{"bbox": [1, 2, 3, 4]}], 'needs either "box"'),
        ("<objects>", [{"label": 3, "point": [1, 2]}], "is not text"),
        ("<objects>", {"ref": ["a", "b"], "bbox": [[1, 2]] * 3}, 'cannot tell which "ref"'),
        ("<ref-object><bbox>", [{"point": [1, 2]}], 'has no "label"'),
        ("<bbox>", {"bbox": [[0.1, 0.1, 0.5, 1]]}, "seem to count from 0 to 1"),
        ("<bbox>", [{"point": [0.5, 0.5]}], "seem to count from 0 to 1"),
        ("<objects>", 7, "Give a list of objects"),
    ],
)
def test_bad_objects(answer, objects, message):
    with pytest.raises(UsageError, match=message):
        answer_of("qwen2-vl", answer, objects)


def test_what_cannot_be_written_is_refused():
    wide, corner = chat("<bbox>", picture=noise(900, 100)), {"bbox": [[0, 0, 50, 50]]}
    with pytest.raises(UsageError, match=r"messages\[1\]: the crop of .* leaves out all of"):
        processor("qwen2-vl").plan(wide, objects=corner, crop=True, train=True)
    with pytest.raises(UsageError, match="cannot say which image"):
        processor("qwen2-vl").plan([*wide[:1], *chat("<objects>")], objects=[*PLAIN, PLAIN[0] | {"image": 1}])
    with pytest.raises(UsageError, match="A video takes no boxes"):
        processor("qwen2-vl").plan([user(video(noise(56, 56, 2)), "<bbox>")], objects=corner)
    with pytest.raises(UsageError, match=r"no token <\|box_start\|>"):
        processor("qwen2-vl", "").plan(wide, objects=corner, train=True)
    with pytest.raises(UsageError, match="The llava family has no known way to write boxes"):
        processor("llava", "").plan(wide, objects=corner, train=True)
    with pytest.raises(UsageError, match="The llava family has no known way to write boxes"):
        processor("llava", "").plan(wide).media[0].read_boxes("[1, 2, 3, 4]")


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen2-vl", "van(100,250),(500,750) at (3, 4)", [("", (64, 120, 320, 360))]),
        (
            "internvl",
            "<ref>a</ref><box>[[0, 0, 500, 500], [500, 500, 1000, 1000]]</box>",
            [("a", (0, 0, 320, 240)), ("a", (320, 240, 640, 480))],
        ),
        ("glm4v", "It is <|begin_of_box|>(500, 500)<|end_of_box|>.", [("", (320, 240))]),
        (
            "qwen3-vl",
            '[{"label": "a}", "bbox_2d": [0, 0, 1100, 500.0],}, {"bbox_2d": [1, 2',
            [("a}", (0, 0, 704, 240))],
        ),
        ("qwen3-vl", '{"label": "[1, 2, 3, 4]", "size": [5, 6]}', []),
        ("gemma4", '[{"box_2d": [250, 100, 750, 500], "label": "van"}]', [("van", (64, 120, 320, 360))]),
    ],
)
def test_generated_text_as_models_write_it(family, text, expected):
    found = processor(family).plan([user(image(PICTURE))]).media[0].read_boxes(text)
    assert [(label, tuple(round(value) for value in own)) for label, own in found] == expected


def test_a_model_that_repeats_itself_gives_no_boxes():
    [medium] = processor("qwen2-vl").plan([user(image(PICTURE))]).media
    for piece in ('{"a', "[1, ", "<|object_ref_start|>", "( ", '{"box": [', "1"):
        assert medium.read_boxes(piece * 20_000) == []


def test_rows_in_every_container(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    proc, expected = processor("qwen2.5-vl"), []

    def row(answer, objects):
        expected.append(proc(chat(answer), objects=objects, train=True))
        turns = [{"role": "user", "content": "<image>Where?"}, {"role": "assistant", "content": answer}]
        return {"messages": turns, "images": ["a.png"], "objects": objects}

    swift = [row("<ref-object><bbox>", VAN), row("<bbox>", {"bbox": [[0.5, 0.5]], "bbox_type": "norm1"})]
    plain = [row("<objects>", PLAIN), row("<objects>", [])]
    for name, rows in (("swift", swift), ("plain", plain)):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in swift + plain))
    prepare(tmp_path / "rows.jsonl", proc, tmp_path / "prepared", workers=1)
    tables = [
        sample for name in ("swift", "plain") for sample in ChatDataset(tmp_path / f"{name}.parquet", proc)
    ]
    for samples in (
        ChatDataset(tmp_path / "rows.jsonl", proc),
        tables,
        PreparedDataset(tmp_path / "prepared", proc),
    ):
        for sample, wanted in zip(samples, expected, strict=True):
            assert_identical(sample, wanted)
    batch = proc.collator(media_root=tmp_path)(swift[:1])
    assert batch["labels"][0].tolist() == expected[0]["labels"].tolist()
