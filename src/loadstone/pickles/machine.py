"""Reads pickles of protocols 0 to 5. It moves values; its `Host` decides what names and calls mean."""

import struct
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol

from loadstone.errors import FormatError, LimitError, LoadstoneError
from loadstone.io.blob import Blob, cut_off
from loadstone.limits import Limits, past_limit
from loadstone.pickles import operands
from loadstone.pickles.compiled import opcode_loop
from loadstone.pickles.cursor import Cursor
from loadstone.pickles.items import keep_state_of_setter


class WindowsLineEndings(FormatError):
    """A line of the pickle ends in CRLF."""


class Host(Protocol):
    """Gives names, calls and states their meaning, and keeps the file's budget."""

    limits: Limits
    objects_left: int
    part: str
    """The shard or nested file that is being read, for messages."""
    replaced: dict[int, Any]
    """Values that BUILD had to make anew, by the id of the one that the memo still holds."""

    @property
    def trusted(self) -> object:
        """None unless some of the file's names are really run."""

    def reading(self, machine: Any) -> AbstractContextManager[None]: ...
    def spend(self, objects: int) -> None: ...
    def too_many_objects(self) -> Exception: ...
    def check_keys(self, keys: Collection[Any]) -> None: ...
    def python2_string(self, content: bytes) -> str | bytes: ...
    def lookup(self, module: Any, name: Any) -> Any: ...
    def unknown_persistent_id(self, identifier: object) -> Any: ...
    def call(self, function: Any, args: Any) -> Any: ...
    def new(self, cls: Any, args: Any, kwargs: Any) -> Any: ...
    def set_state(self, target: Any, state: Any) -> Any: ...
    def set_items(self, target: Any, items: list[Any]) -> None: ...
    def add_items(self, target: Any, items: list[Any], method: str) -> None: ...


class Machine(Cursor):
    """Reads pickles one after another from a blob, starting at `position`."""

    def __init__(
        self,
        host: Host,
        blob: Blob,
        position: int = 0,
        *,
        member: str = "",
        persistent: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(blob, position)
        self.host = host
        self.member = member
        """The part of the container that is being read, for messages."""
        self.persistent = persistent or host.unknown_persistent_id
        self.opcode_position = position
        self._outer_place = "".join(f"{place}, " for place in (host.part, member) if place)
        self.memo_size = 0
        """How many values the last pickle had stored when it ended or failed."""

    @property
    def where(self) -> str:
        return f"{self._outer_place}byte {self.opcode_position}"

    def load(self) -> Any:
        """Read one pickle."""
        host = self.host
        name = self.blob.name
        try:
            with host.reading(self):
                return opcode_loop.run(self)
        except LoadstoneError:
            raise
        except operands.CarriageReturn:
            raise WindowsLineEndings(
                f"{name}: the pickle has Windows line endings (CRLF) at {self.where}, so Git, an editor or "
                "a transfer has treated it as text. Fetch it again as binary. If it is a protocol 0 pickle, "
                "`dos2unix -f` on a copy repairs it."
            ) from None
        except (operands.EndOfData, struct.error):
            raise cut_off(name, f"the pickle ends inside the value at {self.where}") from None
        except MemoryError as error:
            raise LimitError(f"{name}: out of memory at {self.where}. Use mmap=True or open().") from error
        except Exception as error:
            cause = "an opcode lacks its operands" if type(error) is IndexError else str(error)[:300]
            raise FormatError(
                f"{name}: the pickle is damaged at {self.where}: {cause}. Download or save the file again."
            ) from error

    def close_mark(self, opcode: int, items: list[Any], stack: list[Any]) -> None:
        host = self.host
        if opcode == 0x90:  # ADDITEMS
            host.check_keys(items)
            host.add_items(stack[-1], items, "add")
        elif opcode == 0x6C:  # LIST
            stack.append(items)
        elif opcode == 0x64:  # DICT
            stack.append({})
            host.set_items(stack[-1], items)
        elif opcode == 0x91:  # FROZENSET
            host.check_keys(items)
            stack.append(frozenset(items))
        elif opcode == 0x69:  # INST
            stack.append(self._instantiate(self._named_on_two_lines(), tuple(items)))
        elif opcode == 0x6F:  # OBJ
            stack.append(self._instantiate(items[0], tuple(items[1:])))

    def _instantiate(self, cls: Any, args: tuple[Any, ...]) -> Any:
        """INST and OBJ skip `__init__` when they have no arguments for it."""
        skips_init = not args and isinstance(cls, type) and not hasattr(cls, "__getinitargs__")
        return self.host.new(cls, (), {}) if skips_init else self.host.call(cls, args)

    def step(self, opcode: int, stack: list[Any]) -> None:
        host = self.host
        if opcode == 0x92:  # NEWOBJ_EX
            kwargs, args = stack.pop(), stack.pop()
            stack[-1] = host.new(stack[-1], args, kwargs)
        elif opcode == 0x93:  # STACK_GLOBAL
            name = stack.pop()
            stack[-1] = host.lookup(stack[-1], name)
        elif opcode == 0x30:  # POP
            keep_state_of_setter(stack.pop(), stack[-1] if stack else None)
        elif opcode == 0x32:  # DUP
            stack.append(stack[-1])
        elif opcode == 0x80:  # PROTO
            if (protocol := operands.exactly(self, 1)[0]) > 5:
                raise ValueError(f"protocol {protocol} is unknown")
        elif opcode == 0x98:  # READONLY_BUFFER; what we load is always writable
            if not isinstance(stack[-1], bytes | bytearray):
                raise ValueError("a buffer was expected")
        else:
            stack.append(self._new_value(opcode))

    def _new_value(self, opcode: int) -> Any:
        host = self.host
        if opcode in operands.PLAIN:
            return operands.PLAIN[opcode](self)
        if opcode in operands.PYTHON2_STRINGS:
            return host.python2_string(operands.PYTHON2_STRINGS[opcode](self))
        if opcode in operands.INTEGERS:
            number = operands.INTEGERS[opcode](self)
            if number.bit_length() > (limit := host.limits.max_int_bits):
                what = f"an integer at {self.where} has {number.bit_length():,} bits"
                raise past_limit(self.blob.name, what, "max_int_bits", limit)
            return number
        if opcode == 0x8F:  # EMPTY_SET
            host.spend(4)  # a set takes the memory of several other objects
            return set()
        if opcode == 0x63:  # GLOBAL
            return self._named_on_two_lines()
        if opcode == 0x50:  # PERSID
            return self.persistent(operands.line(self).decode("ascii"))
        if opcode in operands.EXTENSION_CODES:
            return host.lookup("<extension>", str(operands.EXTENSION_CODES[opcode](self)))
        if opcode == 0x97:  # NEXT_BUFFER
            raise FormatError(
                f"{self.blob.name}: the pickle at {self.where} needs out-of-band buffers, which are not in "
                "the file. Save it again without buffer_callback."
            )
        raise ValueError(f"0x{opcode:02x} is not an opcode")

    def memo_index(self) -> int:
        index = int(operands.line(self))
        if not 0 <= index < 1 << 32:
            raise ValueError("a memo index is out of range")
        return index

    def _named_on_two_lines(self) -> Any:
        module = operands.line(self).decode("utf-8")
        return self.host.lookup(module, operands.line(self).decode("utf-8"))
