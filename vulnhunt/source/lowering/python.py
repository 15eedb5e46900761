"""Lowers Python."""

from collections.abc import Sequence
from typing import ClassVar

from ast_grep_py import SgNode

from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import Lowering, line, lines_of, number, parts, string, text_of
from vulnhunt.source.lowering.tree import NOTHING, Node

_SPREADS = ("list_splat", "list_splat_pattern", "dictionary_splat")


class Python(Lowering):
    constants: ClassVar[dict[str, tree.Constant]] = {"true": True, "false": False, "none": None}
    operators: ClassVar[dict[str, str]] = {"not in": "in", "!=": "==", "is not": "==", "is": "=="}
    ignored = frozenset({"future_import_statement", "global_statement", "delete_statement", "type_alias_statement"})

    def on_integer(self, node: SgNode) -> Node:
        return number(node.text())

    def on_string(self, node: SgNode) -> Node:
        start, *inside, _ = node.children()
        prefix = start.text().lower()
        pieces = [
            self.field(each, "expression") if each.kind() == "interpolation" else _written(each.text(), prefix)
            for each in inside
        ]
        if len(pieces) == 1 and isinstance(pieces[0], tree.Literal):
            return pieces[0]
        return tree.Text(tuple(pieces), line(node))

    def on_concatenated_string(self, node: SgNode) -> Node:
        pieces = [self.lower(each) for each in parts(node)]
        flat = [part for each in pieces for part in (each.parts if isinstance(each, tree.Text) else (each,))]
        return tree.Text(tuple(flat), line(node))

    def on_attribute(self, node: SgNode) -> Node:
        return tree.Member(self.field(node, "object"), self.noted(text_of(node, "attribute")), line(node))

    def on_subscript(self, node: SgNode) -> Node:
        owner, keys = self.field(node, "value"), parts(node)[1:]
        if not keys or keys[0].kind() == "slice":
            return tree.Operation("slice", owner, NOTHING, line(node))
        return tree.Index(owner, self.sequence(keys, _SPREADS) if keys[1:] else self.lower(keys[0]), line(node))

    def on_call(self, node: SgNode) -> Node:
        given = node.field("arguments")
        listed = [given] if given and given.kind() == "generator_expression" else parts(given)
        return self.call(node, self.field(node, "function"), listed)

    def on_exec_statement(self, node: SgNode) -> Node:
        return self.call(node, tree.Name("exec"), parts(node)[:1])

    on_binary_operator = on_boolean_operator = Lowering.on_binary_expression

    def on_comparison_operator(self, node: SgNode) -> Node:
        operands = parts(node)
        if len(operands) != 2:
            return tree.Block((self.block(operands), NOTHING))
        operator = " ".join(text_of(node, "operators").split())
        return self.operation(node, operator, self.lower(operands[0]), self.lower(operands[1]))

    def on_not_operator(self, node: SgNode) -> Node:
        return tree.Not(self.field(node, "argument"))

    def on_unary_operator(self, node: SgNode) -> Node:
        return tree.Operation(text_of(node, "operator"), tree.Literal(0), self.field(node, "argument"), line(node))

    def on_conditional_expression(self, node: SgNode) -> Node:
        inside = [self.lower(each) for each in parts(node)]
        return tree.If(inside[1], inside[0], inside[2]) if len(inside) == 3 else tree.Block(tuple(inside))

    def on_list(self, node: SgNode) -> Node:
        return self.sequence(parts(node), _SPREADS)

    on_tuple = on_set = on_expression_list = on_pattern_list = on_tuple_pattern = on_list_pattern = on_list
    on_generic_type = on_type_parameter = on_list

    def on_dictionary(self, node: SgNode) -> Node:
        return tree.Collection(tuple(self._entry(each) for each in parts(node)), mapping=True)

    def _entry(self, node: SgNode) -> tuple[Node | None, Node]:
        if node.kind() == "pair":
            return self.field(node, "key"), self.field(node, "value")
        return None, self.lower(node)

    def on_list_comprehension(self, node: SgNode) -> Node:
        element, *clauses = parts(node)
        mapping = element.kind() == "pair"
        body = self.field(element, "value") if mapping else self.lower(element)
        for clause in reversed(clauses):
            if clause.kind() == "for_in_clause":
                body = self.each(self.field(clause, "left"), clause.field("right"), body, line(clause))
            else:
                body = tree.If(self.lower(clause), body, NOTHING)
        return tree.Collection(((NOTHING, body),), mapping)

    on_set_comprehension = on_generator_expression = on_dictionary_comprehension = on_list_comprehension

    def on_assignment(self, node: SgNode) -> Node:
        if node.field("right") is None:
            return NOTHING
        return tree.Assign(self.field(node, "left"), self.field(node, "right"), line(node))

    def on_named_expression(self, node: SgNode) -> Node:
        return tree.Assign(self.field(node, "name"), self.field(node, "value"), line(node))

    def on_as_pattern(self, node: SgNode) -> Node:
        return tree.Assign(self.field(node, "alias"), self.lower(parts(node)[0]), line(node))

    def on_yield(self, node: SgNode) -> Node:
        return tree.Return(self.block(parts(node)), line(node), yields=True)

    def on_assert_statement(self, node: SgNode) -> Node:
        return tree.If(self.block(parts(node)[:1]), NOTHING, tree.Jump(raises=True))

    def on_if_statement(self, node: SgNode) -> Node:
        if self._parent == 0 and "__main__" in text_of(node, "condition"):
            self.main = lines_of(node)
        rest: Node = NOTHING
        for clause in reversed([node, *node.field_children("alternative")]):
            if clause.kind() == "else_clause":
                rest = self.field(clause, "body")
            else:
                rest = tree.If(self.field(clause, "condition"), self.field(clause, "consequence"), rest)
        return rest

    def on_match_statement(self, node: SgNode) -> Node:
        subject, rest, at = tree.Name("<subject>"), NOTHING, line(node)
        chain: Node = rest
        for case in reversed(parts(node.field("body"))):
            pattern = next(iter(parts(case)), case)
            options = [option for each in parts(pattern) for option in self._options(each)]
            body = self.field(case, "consequence")
            if pattern.text() == "_" and not case.field("guard"):
                chain = body
            elif options and all(isinstance(each, tree.Literal) for each in options):
                listed = tree.Collection(tuple((tree.Literal(n), each) for n, each in enumerate(options)))
                chain = tree.If(tree.Operation("in", subject, listed, at), body, chain)
            else:
                captures = [tree.Assign(self.lower(each), subject, at) for each in pattern.find_all(kind="dotted_name")]
                chain = tree.If(NOTHING, tree.Block((*captures, body)), chain)
        return tree.Block((tree.Assign(subject, self.field(node, "subject"), at), chain))

    def _options(self, pattern: SgNode) -> list[Node]:
        return [self.lower(each) for each in (parts(pattern) if pattern.kind() == "union_pattern" else [pattern])]

    def on_for_statement(self, node: SgNode) -> Node:
        loop = self.each(self.field(node, "left"), node.field("right"), self.field(node, "body"), line(node))
        return tree.Block((loop, tree.If(NOTHING, self.field(node, "alternative"), NOTHING)))

    def on_try_statement(self, node: SgNode) -> Node:
        body, handlers, final = [], [], []
        for each in parts(node):
            if each.kind().startswith("except"):
                handlers.append(self.block(parts(each)[-1:]))
            elif each.kind() == "finally_clause":
                final.append(self.lower(each))
            else:
                body.append(self.lower(each))
        # `finally` also runs when every other way out has returned, so it counts as one more handler.
        extra = [tree.Block((each, tree.Jump(raises=True))) for each in final]
        return tree.Block((tree.Try(tree.Block(tuple(body)), (*handlers, *extra)), *final))

    def on_import_statement(self, node: SgNode) -> Node:
        bindings = []
        for name, alias in _aliases(node):
            whole, top = self.imported(name), name.partition(".")[0]
            bindings.append(tree.Assign(tree.Name(alias or top), whole if alias else tree.Import(top), line(node)))
        return tree.Block(tuple(bindings))

    def on_import_from_statement(self, node: SgNode) -> Node:
        named, at = _aliases(node), line(node)
        module = self.imported("".join(text_of(node, "module_name").split()), *(name for name, _ in named))
        if not named:
            self.stars.append(module.module)
        bindings = (tree.Assign(tree.Name(alias or name), tree.Member(module, name, at), at) for name, alias in named)
        return tree.Block(tuple(bindings))

    def on_decorated_definition(self, node: SgNode) -> Node:
        *decorators, definition = parts(node)
        if definition.kind() == "class_definition":
            return self.on_class_definition(definition, decorators)
        return self.on_function_definition(definition, decorators)

    def on_function_definition(self, node: SgNode, decorators: Sequence[SgNode] = ()) -> Node:
        parameters, receiver = self._parameters(node), ""
        decoration = "\n".join(each.text() for each in decorators)
        if self.in_class and parameters and "@staticmethod" not in decoration and parameters[0].name[:1] != "*":
            receiver, parameters = parameters[0].name, parameters[1:]
        details = {"parameters": parameters, "receiver": receiver, "decoration": decoration}
        return self.declared(node, self.define(node, lambda: self.field(node, "body"), decorators, **details))

    def on_lambda(self, node: SgNode) -> Node:
        parameters = self._parameters(node)
        return self.define(node, lambda: tree.Return(self.field(node, "body"), line(node)), parameters=parameters)

    def _parameters(self, node: SgNode) -> tuple[tree.Parameter, ...]:
        found = []
        for each in parts(node.field("parameters")):
            if not each.kind().endswith("separator"):
                written = each.text()
                name = written.partition(":")[0].partition("=")[0].strip()
                annotation, default = self.field(each, "type"), self.field(each, "value")
                found.append(tree.Parameter(name, written[len(name) :], annotation, default))
        return tuple(found)

    def on_class_definition(self, node: SgNode, decorators: Sequence[SgNode] = ()) -> Node:
        bases = self.block(each for each in parts(node.field("superclasses")) if each.kind() != "keyword_argument").body
        return self.declared(node, self.define(node, lambda: self.field(node, "body"), decorators, bases=bases))


def _aliases(node: SgNode) -> list[tuple[str, str]]:
    return [(text_of(each, "name") or each.text(), text_of(each, "alias")) for each in node.field_children("name")]


def _written(text: str, prefix: str) -> tree.Literal:
    return string(text.replace("{{", "{").replace("}}", "}") if "f" in prefix else text, raw="r" in prefix)
