"""Reads a pickle as a description. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass, field
from typing import Any

_MARK = object()
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_IGNORED = {"PROTO", "FRAME"}
_LITERAL_WORDS = ("INT", "LONG", "STRING", "BYTE", "UNICODE", "FLOAT")


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle mentions."""

    module: str
    name: str


@dataclass(eq=False)
class Call:
    """An object that the pickle would make, with the state and items that it would then give it."""

    target: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: list[Any] = field(default_factory=list)


def describe(data: bytes) -> Any:
    """Literals, tuples and lists as they are; a dict as a `Call` whose items are its pairs."""
    stack: list[Any] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """The top `count` values, or those above the last mark."""
        if count is None:
            start = next(i for i in range(len(stack) - 1, -1, -1) if stack[i] is _MARK)
            return pop(len(stack) - start)[1:]
        return [stack.pop() for _ in range(count)][::-1]

    def extend(items: list[Any]) -> None:
        (stack[-1].items if isinstance(stack[-1], Call) else stack[-1]).extend(items)

    def pairs(items: list[Any]) -> list[Any]:
        return list(zip(items[::2], items[1::2], strict=True))

    for opcode, argument, _ in pickletools.genops(data):
        match opcode.name:
            case "STOP":
                return stack.pop()
            case "MARK":
                stack.append(_MARK)
            case "POP" | "POP_MARK":
                pop(1 if opcode.name == "POP" else None)
            case "DUP":
                stack.append(stack[-1])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(Name(*(str(argument).split(" ", 1) if argument else pop(2))))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                stack.append(
                    tuple(pop(int(opcode.name[-1]) if opcode.name[-1].isdigit() else None))
                )
            case "LIST" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(pop() if opcode.name == "LIST" else [])
            case "DICT" | "EMPTY_DICT":
                items = pairs(pop(None if opcode.name == "DICT" else 0))
                stack.append(Call(Name("builtins", "dict"), (), items=items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                extend(pop(1 if opcode.name == "APPEND" else None))
            case "SETITEM" | "SETITEMS":
                extend(pairs(pop(2 if opcode.name == "SETITEM" else None)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                target, arguments, *_keywords = pop(3 if opcode.name == "NEWOBJ_EX" else 2)
                stack.append(Call(target, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if any(word in name for word in _LITERAL_WORDS):
                stack.append(argument)
            case name if name not in _IGNORED:
                raise ValueError(f"its schema uses the pickle opcode {name}")
    raise ValueError("its schema is cut short")
