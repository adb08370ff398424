"""Chats without media, and the time to a first sample, against transformers and the renderers package.

The text is docstrings and source code of Python, NumPy and pandas, or random Chinese. None comes twice.
loadstone and renderers give labels. `apply_chat_template` gives only ids, with the model's own template.
The floor is what gigatoken alone takes: to encode the messages' texts, or to load the vocabulary.
"""

import json
import pickle
import random
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle
from pathlib import Path

import gigatoken
import numpy as np
import renderers
import transformers

import loadstone
from benchmarks.harness import SHARED, Row, race

MODELS = SHARED / "data/models"
ROUNDS = 5

FIRST_SAMPLE = f"""
folder, photo = {str(MODELS / "qwen3-vl")!r}, {str(SHARED / "data/media/photo_2mp_1800x1200.jpg")!r}
parts = [{{"type": "image", "image": photo}}, {{"type": "text", "text": "What is it?"}}]
messages = [{{"role": "user", "content": parts}}]
"""
WITH_LOADSTONE = "import loadstone; loadstone.Processor.from_pretrained(folder)(messages)"
WITH_TRANSFORMERS = (
    "import transformers; transformers.AutoProcessor.from_pretrained(folder).apply_chat_template("
    "messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors='pt')"
)


def sources() -> Iterator[str]:
    paths = [*Path(sysconfig.get_path("stdlib")).glob("*.py"), *Path(np.__file__).parent.rglob("*.py")]
    paths += Path(find_spec("pandas").origin).parent.glob("core/**/*.py")
    return (path.read_text(encoding="utf-8", errors="replace") for path in sorted(paths))


def pieces(*, of_code: bool) -> Iterator[str]:
    """Two paragraphs at a time."""
    texts = (text for source in sources() for text in source.split('"""')[not of_code :: 2])
    parts = (
        part.strip() if of_code else " ".join(part.split()) for text in texts for part in text.split("\n\n")
    )
    found = sorted({part for part in parts if 120 < len(part) < 2000})
    random.Random(0).shuffle(found)
    return map("\n\n".join, zip(found[::2], found[1::2], strict=False))


def without_spaces(tokenizer) -> Iterator[str]:
    words = tokenizer.batch_decode([[number] for number in range(100_000, 105_000)])
    chinese, chance = [word for word in words if re.fullmatch("[\u4e00-\u9fff]+", word)], random.Random(0)
    return ("".join(chance.choice(chinese) + "\u3002" * (at % 10 == 9) for at in range(100)) for _ in count())


def chat_of(texts: Iterator[str], turns: int) -> dict:
    return {
        "messages": [{"role": role, "content": next(texts)} for role in ("user", "assistant") * (turns // 2)]
    }


def agent_log(texts: Iterator[str], calls: int) -> dict:
    parameters = {
        name: {"type": "string", "description": f"The {name} to use."} for name in ("path", "query")
    }
    schema = {"type": "object", "properties": parameters, "required": ["path"]}
    functions = [
        {"name": f"tool{at}", "description": "Looks at a file.", "parameters": schema} for at in range(8)
    ]
    messages = [{"role": "system", "content": "You fix bugs."}, {"role": "user", "content": next(texts)}]
    for at in range(calls):
        thought, arguments = (
            next(texts)[:200].strip(),
            {"path": f"src/file{at}.py", "query": next(texts)[:60]},
        )
        call = {
            "id": f"c{at}",
            "type": "function",
            "function": {"name": f"tool{at % 8}", "arguments": arguments},
        }
        messages.append(
            {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": [call]}
        )
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": next(texts)})
    messages.append({"role": "assistant", "content": next(texts)})
    tools = [{"type": "function", "function": function} for function in functions]
    return json.loads(json.dumps({"messages": messages, "tools": tools}))


def bare_tokenizer(name: str) -> Callable[[], object]:
    """A function that loads it. Like loadstone, it leaves NFC out."""
    values = json.loads((MODELS / name / "tokenizer.json").read_bytes())
    values |= {"normalizer": None} if values["normalizer"] == {"type": "NFC"} else {}
    return partial(gigatoken.Tokenizer.from_json, json.dumps(values, ensure_ascii=False).encode())


def compare(work: str, proc, peers: dict[str, Callable], make: Callable[[], dict], chats: int, target: float):
    """The last of `peers` is the floor."""
    rounds = [[make() for _ in range(chats)] for _ in range(ROUNDS + 1)]

    def each_round(function: Callable) -> Callable[[], object]:
        left = iter(rounds)
        return lambda: [function(**chat) for chat in next(left)]

    ours = partial(proc, train=True)
    ids = ours(**rounds[0][0])["input_ids"].tolist()
    assert ids == peers["transformers"](**rounds[0][0])
    own, *others, floor = (
        seconds / chats for seconds in race(*map(each_round, (ours, *peers.values())), rounds=ROUNDS)
    )
    work = f"{work}, about {float(f'{len(ids):.1g}'):,.0f} tokens"
    for name, seconds in zip(peers, others, strict=False):
        yield Row(
            work, own, "s", name, seconds, floor, speedup_target=target if name == "transformers" else 1
        )


def chat_rows(title: str, name: str) -> Iterator[Row]:
    proc = loadstone.Processor.from_pretrained(MODELS / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS / name)
    peers = {
        "transformers": lambda messages, **keys: tokenizer.apply_chat_template(
            messages, return_dict=False, **keys
        )
    }
    english, code = pieces(of_code=False), pieces(of_code=True)
    works = [
        ("2 turns of English", partial(chat_of, english, 2), 100, 4),
        ("2 turns of code", partial(chat_of, code, 2), 100, 4),
    ]
    if name == "qwen3":
        peers["renderers"] = partial(
            renderers.build_training_sample,
            renderers.create_renderer(tokenizer, renderers.Qwen3RendererConfig()),
        )
        works.append(("2 turns of Chinese", partial(chat_of, without_spaces(tokenizer), 2), 50, 4))
    encode = bare_tokenizer(name)().backend.encode
    peers["floor"] = lambda messages, **_: encode("\n".join(said["content"] for said in messages))
    works += [
        ("60 turns", partial(chat_of, english, 60), 3, 10),
        ("an agent's 30 calls", partial(agent_log, code, 30), 3, 10),
    ]
    for work, make, chats, target in works:
        yield from compare(f"{title}, {work}", proc, peers, make, chats, target)


def start_rows() -> Iterator[Row]:
    """The tokenizer is built when it is first needed, so each is timed with and without a sample."""
    chat, folder = [{"role": "user", "content": "Why?"}], MODELS / "qwen3.5"
    opening = partial(loadstone.Processor.from_pretrained, folder)
    theirs = partial(transformers.AutoTokenizer.from_pretrained, folder)
    own, first, peer, floor = race(
        opening, lambda: opening()(chat), theirs, bare_tokenizer("qwen3.5"), rounds=2
    )
    yield Row("from_pretrained, Qwen3.5", own, "s", "transformers", peer, speedup_target=2)
    yield Row("The same, and a first sample", first, "s", "transformers", peer, floor, speedup_target=2)
    openers = loadstone.Processor, transformers.AutoTokenizer
    ours, theirs = (
        partial(pickle.loads, pickle.dumps(each.from_pretrained(MODELS / "qwen3"))) for each in openers
    )
    own, first, peer, floor = race(ours, lambda: ours()(chat), theirs, bare_tokenizer("qwen3"), rounds=2)
    yield Row("Unpickling in a worker, Qwen3", own, "s", "transformers", peer, speedup_target=2)
    yield Row("The same, and a first sample", first, "s", "transformers", peer, floor, speedup_target=2)


def growth_row() -> Row:
    proc = loadstone.Processor.from_pretrained(MODELS / "qwen3")
    short, long = (
        agent_log(cycle(["Look at the file, and fix the bug. " * 5]), calls) for calls in (100, 1000)
    )
    few, many = race(*(partial(proc, train=True, **log) for log in (short, long)), rounds=3)
    return Row("An agent log of 10 times as many calls, Qwen3", many / few, "x", at_most=12)


def rows(scratch: Path) -> Iterator[Row]:
    yield from chat_rows("Qwen3", "qwen3")
    yield from chat_rows("Gemma 4", "gemma4")
    yield growth_row()
    yield from start_rows()
    starts = (
        partial(subprocess.run, [sys.executable, "-c", FIRST_SAMPLE + code], check=True, capture_output=True)
        for code in (WITH_LOADSTONE, WITH_TRANSFORMERS)
    )
    own, peer = race(*starts, rounds=3)
    yield Row(
        "From the start of Python to the first Qwen3-VL sample",
        own,
        "s",
        "transformers",
        peer,
        speedup_target=4,
    )
