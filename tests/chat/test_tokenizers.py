"""gigatoken gives the ids of tokenizers under every splitting rule for which it is used."""

import json
import os
import pickle
import random

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from loadstone import Processor
from loadstone.chat.text.encoders import TESTED_SPLITS
from tests.chat import folders
from tests.chat.support import assistant, ours, user

RULES = TESTED_SPLITS | {
    "GPT-4": [TESTED_SPLITS["Llama 3"][0].replace(r"\s*[\r\n]+", r"\s*[\r\n]")],
    "unknown": [TESTED_SPLITS["Llama 3"][0].replace("{1,3}", "{1,2}")],
}


def odd_texts(count, seed=0):
    """Text that is hard on the places where one word ends and the next begins."""
    pieces = [
        *[" "] * 8,
        *"\n\r\t\x0b\x1c\x85\xa0\u180e\u2003\u200b\u3000\ufeff▁~>1²٣éßİ中🙂._/\u0301\x00",
        *(
            "  ",
            "\r\n",
            "'s",
            "'LL",
            "1234",
            "हिन्दी",
            "the",
            "Hello",
            "...",
            "> </",
            "e\u0301",
            "<think>",
            "<",
            "かナ",
            "x" * 60,
            "\U00033479\u088f",  # Letters of Unicode 17, which only one of the two libraries knows.
        ),
    ]
    chance = random.Random(seed)
    for _ in range(count):
        yield "".join(
            chance.choice(pieces) if chance.random() < 0.9 else chr(chance.randrange(0xD800))
            for _ in range(chance.randrange(1, 30))
        )


@pytest.fixture(scope="module")
def unsplit():
    """Its merges reach across words, so that any other cut gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(odd_texts(3000, seed=1), trainer)
    return tokenizer.to_str()


def with_rule(unsplit, patterns, ignore_merges, folder):
    """The tokenizer, and a processor that only tokenizes."""
    values = json.loads(unsplit)
    values["model"]["ignore_merges"] = ignore_merges
    del values["model"]["merges"][::-7]  # Some words can then be reached only whole.
    tokenizer = Tokenizer.from_str(json.dumps(values))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last]) if splits else last
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folders.write(folder, tokenizer_config={"eos_token": "<|end|>"}) / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    return tokenizer, Processor.from_pretrained(folder, family="text", chat_template=template)


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_ids_equal_those_of_tokenizers(rule, ignore_merges, unsplit, tmp_path):
    tokenizer, proc = with_rule(unsplit, RULES[rule], ignore_merges, tmp_path)
    for text in odd_texts(600):
        expected = tokenizer.encode(f"{text}<|end|>").ids
        assert proc.plan([user(text)]).input_ids.tolist() == expected, ascii(text)
    assert (proc._parts.tokenizer._encoder._fast is None) == (rule not in TESTED_SPLITS)


def test_the_tokenizer_starts_afresh_before_its_cache_grows_large(small, monkeypatch):
    monkeypatch.setattr("loadstone.chat.text.encoders._TOKENS_PER_CACHE", 100)
    chat = [user("Why is it there?"), assistant("It is parked.")] * 2
    proc, used = pickle.loads(pickle.dumps(small)), []
    for _ in range(10):
        assert proc.plan(chat, train=True) == small.plan(chat, train=True)
        used.append(proc._parts.tokenizer._encoder._fast)
    assert None not in used and len(set(map(id, used))) > 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_tokenizer_survives_a_fork():
    proc, chat = ours("qwen3-vl"), [user("Why? " * 20_000), assistant("So, 中文. " * 20_000)]
    expected = proc.plan(chat, train=True)
    if not (child := os.fork()):
        same = False
        try:
            same = proc.plan(chat, train=True) == expected
        finally:
            os._exit(int(not same))
    assert os.waitpid(child, 0)[1] == 0
