"""Lowers Go as far as the survey needs. Branches and loops are plain blocks, which would not do to follow flows."""

import re

from ast_grep_py import SgNode

from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import Lowering, line, parts, string, text_of
from vulnhunt.source.lowering.tree import Node


class Go(Lowering):
    ignored = frozenset({"struct_type", "interface_type", "function_type", "map_type", "slice_type"})

    def on_source_file(self, node: SgNode) -> Node:
        self.stars.append(".")  # a file sees every name of its package
        return self.block(parts(node))

    on_type_identifier = on_package_identifier = Lowering.on_identifier

    def on_interpreted_string_literal(self, node: SgNode) -> Node:
        return string(node.text()[1:-1], raw=node.text()[0] == "`")

    on_raw_string_literal = on_interpreted_string_literal

    def on_selector_expression(self, node: SgNode) -> Node:
        owner = node.field("operand") or node.field("package")
        return tree.Member(self.lower(owner), text_of(node, "field") or text_of(node, "name"), line(node))

    on_qualified_type = on_selector_expression

    def on_call_expression(self, node: SgNode) -> Node:
        return self.call(node, self.field(node, "function"), parts(node.field("arguments")))

    def on_composite_literal(self, node: SgNode) -> Node:
        return self.call(node, self.field(node, "type"), parts(node.field("body")), new=True)

    def on_return_statement(self, node: SgNode) -> Node:
        """Of several results, the first is the one that is wanted."""
        first, *others = self.block(each for listed in parts(node) for each in parts(listed)).body or [tree.NOTHING]
        return tree.Block((*others, tree.Return(first, line(node))))

    def on_import_spec(self, node: SgNode) -> Node:
        imported = text_of(node, "path")[1:-1]
        alias = text_of(node, "name") or re.sub(r"[/.]v\d+$", "", imported).rpartition("/")[2]
        return tree.Assign(tree.Name(alias), self.imported(imported), line(node))

    def on_var_spec(self, node: SgNode) -> Node:
        names = parts(node.field("left")) or [each for each in node.field_children("name") if each.is_named()]
        pairs = zip(names, parts(node.field("right") or node.field("value")), strict=False)
        return tree.Block(tuple(tree.Assign(self.lower(name), self.lower(value), line(node)) for name, value in pairs))

    on_const_spec = on_short_var_declaration = on_assignment_statement = on_var_spec

    def on_func_literal(self, node: SgNode) -> Node:
        parameters = tuple(
            tree.Parameter(name.text(), annotation=self.field(each, "type"))
            for each in parts(node.field("parameters"))
            for name in each.field_children("name")
        )
        # The receiver is a variable that holds an object of its type.
        own = tuple(
            self.declared(each, self.call(each, self.field(each, "type"), (), new=True))
            for each in parts(node.field("receiver"))
        )
        return self.define(node, lambda: tree.Block((*own, self.field(node, "body"))), parameters=parameters)

    def on_function_declaration(self, node: SgNode) -> Node:
        name, receiver = text_of(node, "name"), node.field("receiver")
        owner = receiver and receiver.find(kind="type_identifier")
        target = tree.Member(self.lower(owner), name, line(node)) if owner else tree.Name(name)
        return tree.Assign(target, self.on_func_literal(node), line(node))

    on_method_declaration = on_function_declaration

    def on_type_spec(self, node: SgNode) -> Node:
        return self.declared(node, self.define(node, tree.Block, bases=()))
