"""The columns of a table that enter a dataset's fingerprint, which saved loader states hold."""

import marshal
from functools import partial
from typing import Any

from loadstone.chat.messages.schema import Schema
from loadstone.rows.row_file import Decoder
from loadstone.rows.tables import MARSHAL_VERSION

# Loader states of version 1 hold a hash of only these columns, for rows that have one of these chats.
_OLD_CHATS = [
    *({name} for name in ("messages", "conversations", "conversation", "texts")),
    *({"prompt", "completion"}, {"query", "response"}, {"instruction", "output"}),
]
_OLD_COLUMNS = {
    *(name for names in _OLD_CHATS for name in names),
    *(f"{kind}_{end}" for kind in ("image", "img", "video") for end in ("path", "paths", "file", "url")),
    *("img", "input", "history", "system", "system_prompt", "tools", "objects", "chosen", "label"),
    *("image", "images", "video", "videos", "audio", "audios"),
    *(
        "functions",
        "chat_template_kwargs",
        "image_processing_config",
        "reasoning",
        "reasoning_content",
        "thinking",
    ),
}


def _identify(hashed: frozenset[str], chats: list[set[str]], row: dict[str, Any]) -> bytes:
    if any(columns <= row.keys() for columns in chats):
        row = {key: value for key, value in row.items() if key in hashed}
    return marshal.dumps(row, MARSHAL_VERSION)


def table_decoder(columns: list[str], schema: Schema) -> Decoder:
    renames = schema.columns.names
    named = {column: renames.get(column, column) for column in columns}
    has_media = not {"image", "images", "video", "videos"}.isdisjoint(named.values())
    is_image_folder = not has_media and any("file_name" in column for column in columns)
    chats = [
        {column for column, name in named.items() if name in names}
        for names in _OLD_CHATS
        if names <= set(named.values()) and schema.task == "sft" and not is_image_folder
    ]
    hashed = frozenset(column for column, name in named.items() if name in _OLD_COLUMNS or column in renames)
    return Decoder(dict, partial(_identify, hashed, chats))
