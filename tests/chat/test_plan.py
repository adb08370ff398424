"""Plans, geometry, and the ways to fit a length."""

import base64
import io
import pickle
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from loadstone import Limits, Processor
from loadstone.chat.errors import AspectRatioError, TooLongError
from loadstone.errors import FormatError, LimitError, MissingFileError, UsageError
from tests.chat import folders
from tests.chat.support import (
    SMOLVLM,
    SMOLVLM2,
    assert_identical,
    assistant,
    image,
    learnt,
    noise,
    ours,
    text_of,
    turn,
    user,
    video,
)
from tests.media.video.clips import write_clip


def blank(width, height, frames=None):
    return np.broadcast_to(np.uint8(0), (height, width, 3) if frames is None else (frames, height, width, 3))


@pytest.fixture(scope="module", params=["qwen2-vl", "qwen3-vl", SMOLVLM2, "llava", "tarsier", "tarsier2"])
def each(request, tmp_path_factory):
    if request.param == "llava":
        return Processor.from_pretrained(
            folders.write_llava(tmp_path_factory.mktemp("m"), folders.LLAVA_WITH_EOS)
        )
    if request.param.startswith("tarsier"):
        return Processor.from_pretrained(
            getattr(folders, f"write_{request.param}")(tmp_path_factory.mktemp("m"))
        )
    return ours(request.param)


def test_a_plan_is_exact_and_needs_only_the_header(small, tmp_path):
    Image.fromarray(noise(640, 480)).save(tmp_path / "a.jpg")
    chat = [user(image(tmp_path / "a.jpg"), "What?"), assistant("A van.")]
    sample = small(chat, train=True)
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000] + b"\xff\xd9")
    plan = small.plan(chat, train=True)
    [medium] = plan.media
    assert (medium.source_size, medium.size, medium.tokens, medium.frames) == ((640, 480), (644, 476), 391, 1)
    assert plan.length == len(sample["input_ids"]) == plan.text_tokens + 391
    assert plan.supervised_tokens == np.count_nonzero(sample["labels"] != -100)
    assert plan == pickle.loads(pickle.dumps(plan)) != small.plan(chat)
    with pytest.raises(FormatError, match=r"messages\[0\].content\[0\]: .*a.jpg"):
        small.build(plan)


def test_every_kind_of_source_gives_the_same_sample(small, tmp_path):
    import torch

    pixels = noise(90, 60)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    encoded, expected = base64.b64encode(data).decode(), small([user(image(pixels))])
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for source in (
        tmp_path / "a.png",
        data,
        f"data:image/png;base64,{encoded}",
        Image.open(io.BytesIO(data)),
        tensor,
    ):
        assert_identical(small([user(image(source))]), expected)
    assert_identical(small([user({"type": "image", "base64": encoded})]), expected)


def test_bad_images_are_named_with_their_place(small, small_folder, tmp_path):
    def chat(source):
        return [user("?"), assistant("A"), user("?", image(source))]

    (tmp_path / "bad.jpg").write_text("<html></html>")
    place = r"^messages\[2\].content\[1\]: "
    with pytest.raises(MissingFileError, match=place + ".*gone.jpg"):
        small.plan(chat(tmp_path / "gone.jpg"))
    with pytest.raises(FormatError, match=place + ".*bad.jpg"):
        small.plan(chat(tmp_path / "bad.jpg"))
    with pytest.raises(UsageError, match=place + ".*allow_urls"):
        small.plan(chat("http://127.0.0.1:9/a.jpg"))
    with pytest.raises(AspectRatioError, match=place + ".*2010x10"):
        small.plan(chat(blank(2010, 10)))
    assert small.plan(chat(blank(2010, 10)), pad=True).media[0].size == (980, 980)
    with pytest.raises(LimitError, match=place + ".*enlarged to 20000x20000"):
        small.plan(chat(blank(20_000, 100)), pad=True)
    with pytest.raises(LimitError, match=place + ".*max_image_pixels"):
        Processor.from_pretrained(small_folder, limits=Limits(max_image_pixels=9999)).plan(
            chat(blank(100, 100))
        )


def test_the_narrowest_bound_is_the_parts_then_the_calls_then_the_processors(small_folder):
    proc = Processor.from_pretrained(small_folder, min_pixels=112**2, max_pixels=224**2)

    def sides(**options):
        parts = [image(blank(999, 999)), image(blank(9, 9)), image(blank(999, 999), max_pixels=56**2)]
        parts += [image(blank(9, 9), min_pixels=448**2), image(blank(999, 999), max_pixels=10**7)]
        return [medium.size[0] for medium in proc.plan([user(*parts)], **options).media]

    assert sides() == [224, 112, 56, 448, 1008]
    assert sides(max_pixels=84**2) == [84, 84, 56, 448, 1008]


@given(st.integers(30, 3000), st.integers(30, 3000), st.integers(10**5, 10**6))
def test_max_pixels_is_never_passed(small, width, height, most):
    chat = [user(image(blank(width, height)))]
    for options in ({"max_pixels": most}, {"min_pixels": most + 1, "pixel_budget": 2 * most}):
        size = small.plan(chat, **options).media[0].size
        assert size[0] * size[1] <= most


@pytest.mark.parametrize(
    "options", [{}, {"crop": True}, {"pad": True}, {"stretch": True}, {"crop": True, "pad": True}]
)
def test_boxes_follow_the_pixels(each, options):
    picture, box = np.zeros((300, 500, 3), np.uint8), (210, 60, 330, 200)
    picture[60:200, 210:330] = 255
    plan = each.plan([user(image(picture))], max_pixels=512 * 512, **options)
    [medium], [[seen]] = plan.media, each.resize(plan).pixels
    rows, columns = np.nonzero(seen[..., 0] > 127)
    found = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    assert medium.to_resized(box) == pytest.approx(found, abs=1)
    assert medium.from_resized(medium.to_resized([box, box])) == pytest.approx(np.array([box, box]))
    assert medium.to_resized(box[:2]) == pytest.approx(found[:2], abs=1)
    with pytest.raises(UsageError, match="not a box"):
        medium.to_resized([1, 2, 3])


def test_crop_pad_and_stretch_come_before_the_familys_own_steps(each):
    picture = Image.fromarray(noise(200, 90))
    padded = Image.new("RGB", (200, 200))
    padded.paste(picture, (0, 55))
    done = {"crop": picture.crop((40, 0, 160, 90)), "pad": padded, "stretch": picture.resize((200, 200))}
    for option, expected in done.items():
        sample = each([user(image(expected))], max_pixels=300_000)
        assert_identical(each([user(image(picture))], max_pixels=300_000, **{option: True}), sample)
        assert_identical(each([user(image(picture, **{option: True}))], max_pixels=300_000), sample)


def test_the_pixel_budget_is_shared_among_frames(small):
    chat = [user(image(blank(999, 999)), video(blank(999, 999, 6), fps=1))]
    assert [medium.size for medium in small.plan(chat, pixel_budget=8 * 224**2).media] == [(224, 224)] * 2
    assert (
        ours(SMOLVLM2).plan([user(image(blank(999, 999)))] * 2, pixel_budget=2 * 1024**2).media[0].tokens
        == 5 * 64
    )


def test_a_fixed_size_tower_is_given_no_more_than_max_pixels(llava_folder):
    proc, chat = Processor.from_pretrained(llava_folder), [user(image(noise(400, 400)))]
    assert_identical(proc(chat, max_pixels=336**2), proc(chat))
    assert proc(chat, max_pixels=40**2)["pixel_values"].std() < proc(chat)["pixel_values"].std() / 3


def test_too_long_is_an_error_by_default(small):
    chat = [user(image(blank(280, 280)), "What?")]
    length = small.plan(chat).length
    assert small.plan(chat, max_length=length).length == length
    with pytest.raises(TooLongError, match=f"{length} tokens, 100 of them") as caught:
        small.plan(chat, max_length=length - 1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.length, copy.max_length) == (length, length - 1)


LONG = [
    turn("system", "Be brief."),
    user(image(blank(280, 280)), "What is in this picture?"),
    assistant("A van. " * 5),
    user("Why is it there?"),
    assistant("It is parked. " * 5),
    user(video(blank(140, 140, 6), fps=1), "And now?"),
    assistant("A bird moves. " * 5),
]


@pytest.mark.parametrize("overflow", ["truncate", "shrink", "drop_turns"])
@pytest.mark.parametrize("train", [False, True])
def test_no_limit_cuts_a_medium_or_loses_every_label(small, overflow, train):
    chat, fitted = LONG if train else LONG[:-1], 0
    for limit in range(5, small.plan(chat, train=train).length, 3):
        try:
            plan = small.plan(chat, train=train, max_length=limit, overflow=overflow)
        except TooLongError:
            assert not fitted, f"a smaller limit than {limit} was met"
            continue
        fitted += 1
        sample, text = small.build(plan), small.decode(plan.input_ids)
        rows = sum(len(sample.get(key, ())) for key in ("pixel_values", "pixel_values_videos"))
        assert plan.length <= limit and sample["mm_token_type_ids"].astype(bool).sum() * 4 == rows
        assert text.count("<|vision_start|>") == text.count("<|vision_end|>") == len(plan.media)
        assert plan.cut_tokens or plan.dropped_messages or plan.shrunk
        if train:
            assert learnt(small, plan)[-1].endswith("<|im_end|>") and plan.supervised_tokens > 1
        else:
            assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert fitted > 5


def test_truncation_for_training_keeps_the_start(small):
    whole = small.plan(LONG, train=True)
    plan = small.plan(LONG, train=True, max_length=whole.length - 4, overflow="truncate")
    assert (plan.length, plan.cut_tokens) == (whole.length - 4, 4)
    assert plan.input_ids[:-1].tolist() == whole.input_ids[: plan.length - 1].tolist()
    before_the_video = small.plan(LONG, train=True, max_length=whole.length - 60, overflow="truncate")
    assert learnt(small, before_the_video) == learnt(small, whole)[:2]
    assert [medium.kind for medium in before_the_video.media] == ["image"]


def test_truncation_for_generation_shortens_the_longest_text(small):
    text = text_of(
        small, [user("A van. " * 99, "Why?"), assistant("It is")], max_length=40, overflow="truncate"
    )
    assert text.startswith("<|im_start|>user\nA van. A van.") and text.endswith(
        "Why?<|im_end|>\n<|im_start|>assistant\nIt is"
    )


def test_turns_are_dropped_oldest_first_and_those_with_media_last(small):
    def dropping(limit):
        return small.plan(LONG, train=True, max_length=limit, overflow="drop_turns")

    one = dropping(small.plan(LONG, train=True).length - 1)
    two = dropping(one.length - 1)
    assert (one.dropped_messages, two.dropped_messages) == (2, 4)
    assert one.input_ids.tolist() == small.plan(LONG[:3] + LONG[5:], train=True).input_ids.tolist()
    assert two.input_ids.tolist() == small.plan(LONG[:1] + LONG[5:], train=True).input_ids.tolist()
    assert two.media[0].where == "messages[5].content[0]"


def test_dropping_turns_keeps_the_last_answer_that_is_learnt(small):
    chat = [*LONG[:-1], {**LONG[-1], "weight": 0}]
    plan = small.plan(chat, train=True, max_length=80, overflow="drop_turns")
    assert learnt(small, plan) == ["It is parked. " * 5 + "<|im_end|>"]


def test_shrinking_takes_from_the_largest_and_fills_the_room(small):
    plan = small.plan(
        [user(image(blank(1600, 1200)), image(blank(140, 140)))], max_length=500, overflow="shrink"
    )
    assert plan.media[1].size == (140, 140) and 450 < plan.length <= 500


def test_shrinking_a_video_lowers_the_frame_count_too(each):
    if each.family == "llava":
        with pytest.raises(TooLongError, match="do not help"):
            each.plan([user(image(blank(999, 999)))], max_length=500, overflow="shrink")
        return
    chat = [user(video(blank(640, 360, 64), fps=1))]
    plan = each.plan(chat, max_length=1300, overflow="shrink")
    [medium] = plan.media
    assert 1100 < plan.length <= 1300 and 1 < medium.frames < 64
    assert (medium.times[0], medium.times[-1]) == (0, 63) and medium.size[0] > 200


def test_fewer_frames_stand_for_more_time(small):
    plan = small.plan([user(video(blank(640, 360, 64), fps=1))], max_length=300, overflow="shrink")
    assert small.build(plan)["second_per_grid_ts"] == pytest.approx([2 * 64 / plan.media[0].frames])


def test_shrinking_takes_tiles_from_smolvlm():
    chat = [user(image(blank(640, 480)))]
    tokens = [
        ours(SMOLVLM).plan(chat, max_length=n, overflow="shrink").vision_tokens for n in (900, 800, 400, 100)
    ]
    assert tokens == [13 * 64, 10 * 64, 5 * 64, 64]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_lenght": 5}, "Did you mean 'max_length'"),
        ({"overflow": "cut"}, "overflow cannot be"),
        ({"max_length": 0}, "max_length must be"),
        ({"max_pixels": float("nan")}, "max_pixels must be"),
        ({"pad": "yes"}, "True or False"),
        ({"train": "no"}, "True or False"),
        ({"tools": [len]}, "list of dicts"),
        ({"template_variables": {"a": object()}}, "JSON data"),
    ],
)
def test_bad_options(small, options, message):
    with pytest.raises(UsageError, match=message):
        small([user("?")], **options)


def test_shrinking_a_file_keeps_its_frames_evenly_spaced(small, tmp_path):
    write_clip(tmp_path / "a.mp4", frames=121, rate=24)
    chat = [user(video(tmp_path / "a.mp4"))]
    [medium] = small.plan(chat, max_length=small.plan(chat).length - 10, overflow="shrink").media
    assert medium.indices == (0, 24, 48, 72, 96, 120)


def test_an_allowed_url_is_fetched_once(small, small_folder, tmp_path):
    Image.fromarray(noise(90, 60)).save(tmp_path / "a.png")
    write_clip(tmp_path / "a.mp4")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        proc = Processor.from_pretrained(small_folder, allow_urls=True)
        try:
            sample = proc([user(image(f"{url}/a.png"), video(f"{url}/a.mp4"))])
        finally:
            server.shutdown()
    assert asked == ["/a.png", "/a.mp4"]
    assert_identical(sample, small([user(image(tmp_path / "a.png"), video(tmp_path / "a.mp4"))]))
