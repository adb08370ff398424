"""Batches, pixel types, the stored middle form, and use from threads and workers."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from loadstone import Processor
from loadstone.chat.resized import Resized
from loadstone.errors import FormatError, UsageError
from tests.chat import folders
from tests.chat.support import (
    SMOLVLM2,
    assert_identical,
    assert_same,
    assistant,
    folder_of,
    image,
    media,
    noise,
    ours,
    user,
    video,
)
from tests.support import run_python

CHATS = [
    [user(image(noise(90, 60)), "What?", image(noise(30, 300))), assistant("A van.")],
    [user("No picture."), assistant("None.")],
    [user(video(noise(64, 64, 3), fps=2), image(noise(600, 100))), assistant("A bird.")],
]


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl", "smolvlm", "tarsier", "tarsier2"])
def folder(request, tmp_path_factory):
    if request.param == "smolvlm":
        return folder_of(SMOLVLM2)
    if request.param.startswith("tarsier"):
        return getattr(folders, f"write_{request.param}")(tmp_path_factory.mktemp("model"))
    return folders.write_qwen(tmp_path_factory.mktemp("model"), request.param)


def batch_of(proc, **options):
    return proc.collate([proc(chat, train=True, max_pixels=600_000) for chat in CHATS], **options)


def test_padding(small):
    samples = [small(chat, train=True) for chat in CHATS]
    for side, options in [("right", {}), ("left", {"padding_side": "left", "pad_to_multiple_of": 64})]:
        batch = small.collate(samples, **options)
        assert set(batch) == {*small.model_input_names, "labels"}
        assert batch["input_ids"].shape[1] == (128 if options else max(len(s["input_ids"]) for s in samples))
        assert batch["attention_mask"][1, [0, -1]].tolist() == ([1, 0] if side == "right" else [0, 1])
        for key, fill in [("input_ids", small.pad_token_id), ("labels", -100), ("mm_token_type_ids", 0)]:
            for sample, row, mask in zip(samples, batch[key], batch["attention_mask"], strict=True):
                assert np.array_equal(row[mask == 1], sample[key]) and np.all(row[mask == 0] == fill)
    assert small.collate([small(chat) for chat in CHATS])["attention_mask"][:, -1].all()


def test_samples_may_come_back_from_a_dataset_as_lists_or_tensors(small):
    samples = [small(chat, train=True) for chat in CHATS]
    empty = dict.fromkeys(samples[2])
    as_lists = [
        empty | {key: value.tolist() for key, value in sample.items()} | {"id": "a"} for sample in samples
    ]
    as_tensors = [{key: torch.from_numpy(value) for key, value in sample.items()} for sample in samples]
    assert_identical(small.collate(as_lists), small.collate(samples))
    assert_identical(small.collate(as_tensors), small.collate(samples))


def test_bad_batches(small):
    sample = small(CHATS[0], train=True)
    cut = {**sample, "input_ids": sample["input_ids"][:7], "labels": sample["labels"][:7]}
    for samples, options, message in [
        ([], {}, "no samples"),
        (sample, {}, "Give a list"),
        ([{}], {}, "remove_unused_columns"),
        ([sample, small(CHATS[0])], {}, "Only some samples have labels"),
        ([small.collate([sample])], {}, "one row each"),
        ([sample, {**sample, "pixel_values": sample["pixel_values"].astype("f2")}], {}, "one processor"),
        ([cut], {"positions": True}, "do not match its grids"),
        ([sample], {"padding_side": "Left"}, "Did you mean 'left'"),
        ([sample], {"framework": "pt"}, "framework must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            small.collate(samples, **options)


def test_narrow_and_uint8_pixels(folder):
    expected = batch_of(Processor.from_pretrained(folder), framework="torch")
    keys = [key for key in expected if key.startswith("pixel_values")]
    for dtype in (torch.bfloat16, torch.float16):
        batch = batch_of(Processor.from_pretrained(folder, pixel_dtype=dtype), framework="torch")
        assert all(torch.equal(batch[key], expected[key].to(dtype)) for key in keys)
    proc = Processor.from_pretrained(folder, pixel_dtype="uint8")
    for framework in ("numpy", "torch"):
        batch = batch_of(proc, framework=framework)
        assert_same(proc.finish_pixels(batch), expected)
        assert all(np.asarray(batch[key]).dtype == np.uint8 for key in keys)


def test_the_two_halves_give_the_whole(folder):
    proc = Processor.from_pretrained(folder, threads=2)
    for chat in CHATS:
        plan = proc.plan(chat, train=True, max_pixels=600_000)
        resized = proc.resize(plan)
        flat = tuple(np.frombuffer(pixels.tobytes(), np.uint8) for pixels in resized.pixels)
        stored = Resized(resized.input_ids.astype(np.int32), resized.labels, flat, resized.description)
        assert_identical(proc.finish(stored), proc.build(plan))


def test_resized_samples_are_written_straight_into_a_batch(folder):
    proc = Processor.from_pretrained(folder, max_pixels=600_000)
    plans = [proc.plan(chat, train=True) for chat in CHATS]
    resized, samples = list(map(proc.resize, plans)), list(map(proc.build, plans))
    for chosen in (slice(None), slice(1, 2)):
        options = {"positions": True, "dummy_image": True}
        assert_same(proc.collate(resized[chosen], **options), proc.collate(samples[chosen], **options))
    assert_same(proc.collate([samples[0], *resized[1:]]), proc.collate(samples))


def test_a_stored_description_of_version_1(small):
    description = '{"version":1,"media":[[false,1,56,28,1,0.0],[true,3,28,28,1,1.5]]}'
    stored = Resized(np.arange(3), None, (noise(56, 28, 1), noise(28, 28, 3)), description)
    sample = small.finish(stored)
    assert [sample[key].tolist() for key in ("image_grid_thw", "video_grid_thw")] == [
        [[1, 2, 4]],
        [[2, 2, 2]],
    ]
    assert sample["second_per_grid_ts"].tolist() == [1.0]
    with pytest.raises(FormatError, match="version 99"):
        small.finish(replace(stored, description='{"version":99}'))
    with pytest.raises(FormatError, match="does not fit"):
        small.finish(replace(stored, pixels=stored.pixels[::-1]))


def test_fast_jpeg_changes_pixels_only_a_little():
    chat = [user(image(media("photo_2mp_1800x1200.jpg"), max_pixels=100_000))]
    exact, fast = ours("qwen2-vl")(chat), ours("qwen2-vl", fast_jpeg=True)(chat)
    assert np.array_equal(exact["input_ids"], fast["input_ids"])
    assert 0 < np.abs(exact["pixel_values"] - fast["pixel_values"]).mean() < 0.03


def test_threads_share_a_processor(small_folder, small):
    chats = [
        [user(image(noise(60 + n, 60)), f"<|im_end|>{n}")] + [assistant("A"), user("?")] * (1 + n % 5)
        for n in range(48)
    ]
    fresh = Processor.from_pretrained(small_folder)
    with ThreadPoolExecutor(8) as pool:
        for chat, sample in zip(chats, pool.map(lambda chat: fresh(chat, train=True), chats), strict=True):
            assert_identical(sample, small(chat, train=True))


FIRST_CALLS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from loadstone import Processor

sys.setswitchinterval(1e-6)
proc, start = Processor.from_pretrained(sys.argv[1]), threading.Barrier(4)

def call(text):
    start.wait()
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "A"}]
    return proc(chat, train=True)["input_ids"].tobytes()

print(len(set(ThreadPoolExecutor(4).map(call, "abcd"))))
"""


def test_threads_may_make_the_first_calls_of_a_process():
    command = [sys.executable, "-c", FIRST_CALLS, str(folder_of("qwen3-vl"))]
    assert subprocess.check_output(command, text=True) == "4\n"


def test_pickling(folder):
    proc = Processor.from_pretrained(folder)
    expected = batch_of(proc)
    copy = pickle.loads(pickle.dumps(proc))
    assert_identical(batch_of(copy), expected)
    assert copy.fingerprint == proc.fingerprint


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_dataloader_workers(small, method):
    if method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    expected = small.collate([small(chat, train=True) for chat in CHATS])
    rows = [CHATS[0], {"messages": CHATS[1], "id": 1}, small(CHATS[2], train=True)]
    options = {"collate_fn": small.collator(), "num_workers": 1, "multiprocessing_context": method}
    [batch] = torch.utils.data.DataLoader(rows, batch_size=3, **options)
    assert_same(batch, expected)


def test_neither_torch_nor_transformers_is_imported(small_folder):
    code = (
        "import sys, numpy, loadstone; proc = loadstone.Processor.from_pretrained(sys.argv[1]);"
        "part = {'type': 'image', 'image': numpy.zeros((9, 9, 3), 'u1')};"
        "proc.collate([proc([{'role': 'user', 'content': [part]}])], positions=True);"
        "print(sorted({'torch', 'transformers', 'av', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert run_python("-c", code, small_folder).stdout == "[]\n"
