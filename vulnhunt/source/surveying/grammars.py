"""For each language that the parser knows, the kinds of node that define and call."""

from typing import NamedTuple


class Grammar(NamedTuple):
    functions: frozenset[str]
    classes: frozenset[str]
    calls: frozenset[str]
    nameless: frozenset[str]  # functions that take a name from where they stand


def _grammar(functions: str, classes: str, calls: str, nameless: str = "") -> Grammar:
    return Grammar(*(frozenset(kinds.split()) for kinds in (functions, classes, calls, nameless)))


_JAVASCRIPT = _grammar(
    "function_declaration generator_function_declaration method_definition",
    "class_declaration class",
    "call_expression new_expression",
    "arrow_function function_expression generator_function",
)
_TYPESCRIPT = _JAVASCRIPT._replace(classes=_JAVASCRIPT.classes | {"abstract_class_declaration"})

GRAMMARS = {
    "python": _grammar("function_definition", "class_definition", "call"),
    "javascript": _JAVASCRIPT,
    "typescript": _TYPESCRIPT,
    "tsx": _TYPESCRIPT,
    "go": _grammar("function_declaration method_declaration", "type_spec", "call_expression", "func_literal"),
    "java": _grammar(
        "method_declaration constructor_declaration",
        "class_declaration interface_declaration enum_declaration record_declaration",
        "method_invocation object_creation_expression",
    ),
    "kotlin": _grammar("function_declaration", "class_declaration object_declaration", "call_expression"),
    "scala": _grammar("function_definition", "class_definition object_definition trait_definition", "call_expression"),
    "c": _grammar("function_definition", "", "call_expression"),
    "cpp": _grammar("function_definition", "class_specifier struct_specifier", "call_expression"),
    "csharp": _grammar(
        "method_declaration constructor_declaration local_function_statement",
        "class_declaration struct_declaration interface_declaration record_declaration",
        "invocation_expression object_creation_expression",
    ),
    "rust": _grammar("function_item", "impl_item trait_item mod_item struct_item enum_item", "call_expression"),
    "ruby": _grammar("method singleton_method", "class module", "call"),
    "php": _grammar(
        "function_definition method_declaration",
        "class_declaration trait_declaration interface_declaration",
        "function_call_expression member_call_expression scoped_call_expression",
    ),
    "swift": _grammar("function_declaration", "class_declaration protocol_declaration", "call_expression"),
    "bash": _grammar("function_definition", "", "command"),
    "lua": _grammar("function_declaration", "", "function_call"),
    "elixir": _grammar("", "", "call"),
    "haskell": _grammar("function bind", "", "apply"),
    "solidity": _grammar(
        "function_definition modifier_definition",
        "contract_declaration library_declaration interface_declaration",
        "call_expression",
    ),
    "dart": _grammar("function_declaration method_declaration", "class_declaration", "call_expression"),
}
# In Elixir a definition is a call.
DEFINING_CALLS = {"elixir": {"def": "function", "defp": "function", "defmacro": "function", "defmodule": "class"}}
