import numpy as np
import pytest
import torch

from loadstone import ChatDataset, ChatStream, Loader, Processor
from tests.chat.data.shards import picture, text_row
from tests.chat.data.support import write_model

DEVICE = "cuda"


@pytest.mark.parametrize("threads", [0, 3])
def test_a_batch_is_whole_and_stays_so_while_a_slow_step_reads_it(threads):
    rows = np.repeat(np.arange(48, dtype=np.float32)[:, None], 1 << 19, axis=1)
    weights, sums = torch.eye(2048, device=DEVICE), []
    for batch in Loader(rows, batch_size=2, device=DEVICE, threads=threads, transform=lambda x: x + 1):
        early = batch.mean(1, dtype=torch.float64)
        for _ in range(4):  # queued work, during which the next copies run
            weights = weights @ weights
        sums.append(torch.stack([early, batch.mean(1, dtype=torch.float64)]))
    assert torch.cat(sums, 1).tolist() == [list(range(1, 49))] * 2


def test_the_copy_does_not_queue_behind_the_step():
    def stream_of(_):
        return torch.cuda.current_stream()

    [used] = Loader(np.zeros((2, 4)), batch_size=2, device=DEVICE, transform=stream_of)
    assert used != torch.cuda.current_stream()


def test_threads_use_the_device_of_the_loop():
    with torch.cuda.device(last := torch.cuda.device_count() - 1):
        loader = Loader(np.zeros((4, 2)), batch_size=2, device=DEVICE, threads=2)
    assert {batch.device.index for batch in loader} == {last}


@pytest.mark.parametrize("made", [ChatDataset, ChatStream, lambda *given: ChatStream(*given).pack(200)])
def test_chats_arrive_with_finished_pixels(tmp_path, made):
    model, rows = write_model(tmp_path), [text_row(n) | {"image": picture(n, 112)} for n in range(6)]
    raw, plain = Processor.from_pretrained(model, pixel_dtype="uint8"), Processor.from_pretrained(model)
    moved = Loader(made(rows, raw), batch_size=2, device=DEVICE, threads=2)
    for batch, expected in zip(
        moved, Loader(made(rows, plain), batch_size=2, framework="torch"), strict=True
    ):
        assert batch.keys() == expected.keys()
        for key, value in expected.items():
            if torch.is_tensor(value):
                assert batch[key].device.type == DEVICE
                torch.testing.assert_close(batch[key].cpu(), value, rtol=0, atol=1e-6)
            else:
                assert batch[key] == value
