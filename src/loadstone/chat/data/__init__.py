"""Whole chat datasets: read, check, prepare and pack them."""

from loadstone.chat.data.checking.check import check
from loadstone.chat.data.checking.report import CheckReport
from loadstone.chat.data.dataset import ChatDataset
from loadstone.chat.data.mixing import mix
from loadstone.chat.data.packing.datasets import GroupedDataset, PackedDataset
from loadstone.chat.data.prepared.dataset import PreparedDataset
from loadstone.chat.data.prepared.prepare import PrepareReport, prepare
from loadstone.chat.data.problems import Problem
from loadstone.chat.data.stream import ChatStream
from loadstone.chat.data.views import View

__all__ = [
    "ChatDataset",
    "ChatStream",
    "CheckReport",
    "GroupedDataset",
    "PackedDataset",
    "PrepareReport",
    "PreparedDataset",
    "Problem",
    "View",
    "check",
    "mix",
    "prepare",
]
