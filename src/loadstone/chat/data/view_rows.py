"""A dataset or a view as a source of rows, so that `prepare` and `check` take what it has chosen."""

from collections.abc import Iterator

from loadstone.chat.data.transforms import chat_of
from loadstone.chat.data.views import BaseChatDataset
from loadstone.chat.messages.rows import Conversation
from loadstone.chat.messages.schema import Schema
from loadstone.errors import MismatchError
from loadstone.rows.memory import ListRows
from loadstone.rows.row_file import Decoder, Span


def _identify(conversation: Conversation) -> bytes:
    return ListRows.decoder.identify([chat_of(conversation), conversation.kept, conversation.reference])


def _as_parsed(conversation: Conversation) -> Conversation:
    return conversation


class ViewRows(ListRows):
    """Its rows are conversations, which a schema lets pass."""

    decoder = Decoder(_as_parsed, _identify)

    def __init__(self, view: BaseChatDataset, schema: Schema) -> None:
        if (view.task, view.train) != (schema.task, schema.train):
            raise MismatchError(
                f"The view has task={view.task!r} and train={view.train}. Pass the same here."
            )
        super().__init__(view, f"<{type(view).__name__}>")

    def _spans(self, rows: range) -> Iterator[Span]:
        for at in rows:
            with self.rows.conversation(at) as conversation:
                span = Span(at + 1, at + 1, conversation)
            yield span
