import json
import pickle
import random
import string
from argparse import Namespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadstone
from loadstone.masking import MASK, mask, mask_text, masked_names
from tests.support import run_cli

# Built here, so that no scanner takes this file for a leak.
RANDOM = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=34))


@pytest.mark.parametrize(
    "value",
    [
        *(
            {name: "hf_DUMMY"}
            for name in [
                "token",
                "hub_token",
                "HF_TOKEN",
                "hfToken",
                "hftoken",
                "token_hf",
                "wandb_key",
                "WANDB_API_KEY",
                "apikey",
                "aws_secret_access_key",
                "aws_access_key_id",
                "PGPASSWORD",
                "db_pass",
                "client-secret",
                "github_pat",
                "auth",
                "Authorization",
                "use_auth_token",
                "slack_webhook",
            ]
        ),
        {"credentials": {"user": "DUMMY", "more": ["DUMMY"]}},
        {"api_keys": ["DUMMY"]},
        {"headers": [("Authorization", "DUMMY")]},
        {"password": b"DUMMY"},
        {"argv": ["train.py", "--hf-token", "DUMMY", "--lr", "3"]},
        "python train.py --hub_token DUMMY --lr 3",
        "python train.py --storage-option=secret=DUMMY",
        "Args(lr=3, hub_token='DUMMY')",
        json.dumps({"args": json.dumps({"hub_token": "DUMMY"})}),
        "lr: 3\nlogger:\n  api_key: DUMMY\n",
        "Server=db;Password=DUMMY;Port=1",
        "curl -H 'Authorization: Bearer DUMMY'",
        "see https://ada:DUMMY@example.org/a.",
        "postgresql://ada:DU/MMY@DUMMY@db:5432/x",
        "https://DUMMY@example.org/a.git",
        "https://example.org/a.jpg?X-Amz-Signature=DUMMY&X-Amz-Expires=60",
        "https://example.org/a.jpg?sv=2&sig=DUMMY",
        "https://example.org/a.jpg?unheard_of=0DUMMY9",
        "https://example.org/a#access_token=DUMMY",
        {"https://ada:DUMMY@example.org": 1},
        f"https://example.org/services/T0/{RANDOM}",
        {"note": f"use hf_{RANDOM}."},
        {"note": f"newco_{RANDOM}"},
        "-----BEGIN RSA PRIVATE KEY-----\nDUMMY\n-----END RSA PRIVATE KEY-----",
        *("/home/DUMMY", "a:/home/DUMMY/b", "/Users/DUMMY/x", "/nfs/home/DUMMY/x", "file:///home/DUMMY/x"),
        "C:\\Users\\DUMMY Smith\\x",
    ],
    ids=str,
)
def test_secrets_are_masked(value):
    masked = mask(value)
    assert "MMY" not in str(masked)
    assert RANDOM not in str(masked)
    assert mask(masked) == masked


def test_ordinary_values_stay():
    settings = {
        "max_tokens": 512,
        "eos_token": "END_OF_TEXT",
        "eos_token_id": 151645,
        "use_auth_token": True,
        "image_token": "<|image_pad|>",
        "boi_token": "[IMG]",
        "instance_token": "sks",
        "hub_token": None,
        "additional_special_tokens": ["<a>", "think"],
        "tokenizer": "Qwen/Qwen3-8B",
        "token_type": "bpe",
        "cond_stage_key": "caption",
        "monitor_key": "val/mAP50",
        "ignore_keys": ["model_ema.decay"],
        "password_file": "/run/secrets/db",
        "author": "Ada",
        "commit": "3f9a0c" * 6,
        "keyword": "A-1",
        "num_key_value_heads": 8,
        "class": "my_Qwen2VLForConditionalGeneration",
        "bypass": "always",
        "paths": ["/data/home.jpg", "data/home/a/b.jpg", f"img_{RANDOM}.jpg", "/rooted/x"],
        "urls": ["hf://o/n@main/a", "http://localhost:80/a@b?page=2", "https://example.org/home/a/b"],
        "text": [
            "max_tokens=512 eos_token='</s>' token=True",
            "Unexpected token: the bearer of it",
            "Pass token= with KEY=VALUE",
        ],
        "targets": ["key", "value"],
    }
    assert mask(settings) == settings


def test_what_is_left_still_says_where_and_which():
    value = {"data": ["/home/ada/d.jsonl", "https://a:b@example.org/x?page=2&sig=s"], "token": "abcd", "n": 1}
    masked = mask(value)
    assert masked == {
        "data": ["~/d.jsonl", "https://***@example.org/x?page=2&sig=***"],
        "token": MASK,
        "n": 1,
    }
    assert masked_names(value, masked) == ["data.0", "data.1", "token"]


@given(st.lists(st.sampled_from([*"=:/@?&# '\"\n", "a://", "token", "--", "key", "Ab1x9", "/home/"])))
def test_text_without_a_secret_or_a_home_is_unchanged(parts):
    text = "".join(parts)
    masked = mask_text(text)
    assert masked == text or MASK in masked or "~" in masked


@pytest.mark.parametrize("unit", ["a", "a://b:", "token='", "--key ", "/a", "ab_", "eyJ", "a://b?", "key=<"])
def test_long_text_ends(unit):
    assert mask_text(unit * 50_000 + " /home/ada").endswith(" ~")


def test_an_error_shortens_only_our_own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for path, shown in ((tmp_path / "a.pt", "~/a.pt"), ("/home/nobody/a.pt", "/home/nobody/a.pt")):
        with pytest.raises(loadstone.LoadstoneError, match=f"^{shown}: no such file"):
            loadstone.open(path)


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_inspect_masks_and_load_does_not(tmp_path, flags):
    path = tmp_path / "args.pkl"
    path.write_bytes(pickle.dumps({"args": Namespace(hf_token="DUMMY", out="/home/DUMMY/o", max_tokens=77)}))
    shown = run_cli("inspect", path, *flags).stdout
    assert "77" in shown
    assert "DUMMY" not in shown
    assert loadstone.load(path)["args"].hf_token == "DUMMY"


def test_a_renaming_is_no_key():
    advice = "pass --rename-key default= or --rename-key ^gamma=weight"
    assert mask(advice) == advice
