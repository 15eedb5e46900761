"""Lowers JavaScript and TypeScript. An export becomes the variable `exports.NAME`, in either module system."""

from typing import ClassVar

from ast_grep_py import SgNode

from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import Lowering, decorators_of, line, number, parts, string, text_of
from vulnhunt.source.lowering.tree import NOTHING, Node

DEFAULT_EXPORT = "exports.default"
_HTML = "__html"  # React writes what an object holds under this key as HTML
_JOINING_TAGS = ("raw", "dedent", "outdent", "stripIndent", "stripIndents", "oneLine")
_HOLDERS = {"variable_declarator": "name", "assignment_expression": "left", "pair": "key"}
_HOISTED = ("function_declaration", "generator_function_declaration")


class JavaScript(Lowering):
    constants: ClassVar[dict[str, tree.Constant]] = {"true": True, "false": False, "null": None, "undefined": None}
    operators: ClassVar[dict[str, str]] = {
        "&&": "and", "||": "or", "??": "or", "===": "==", "!==": "==", "!=": "==", "/": "div", "%": "mod",
    }  # fmt: skip
    ignored = frozenset(
        {"interface_declaration", "type_alias_declaration", "ambient_declaration", "type_annotation", "decorator"}
    )

    def on_statement_block(self, node: SgNode) -> Node:
        return self.block(sorted(parts(node), key=lambda each: each.kind() not in _HOISTED))

    on_program = on_statement_block
    on_this = on_shorthand_property_identifier = on_shorthand_property_identifier_pattern = Lowering.on_identifier

    def on_super(self, node: SgNode) -> Node:
        return self.call(node, tree.Name("super"), ())

    def on_import(self, node: SgNode) -> Node:
        return tree.Name("require")

    def on_number(self, node: SgNode) -> Node:
        return number(node.text())

    def on_string(self, node: SgNode) -> Node:
        return self._string(node.text()[1:-1])

    def _string(self, text: str) -> Node:
        if "<" in text:
            self.with_tags.add(self._parent)
        return string(text)

    def on_property_identifier(self, node: SgNode) -> Node:
        return tree.Literal(node.text())

    def on_regex(self, node: SgNode) -> Node:
        pattern = string(text_of(node, "pattern"), raw=True)
        self.calls.append(
            (self._parent, call := tree.Call(tree.Name("RegExp"), (pattern,), (), line(node), line(node)))
        )
        return call

    def on_template_string(self, node: SgNode) -> Node:
        pieces = [
            self.lower(each) if each.kind() == "template_substitution" else self._string(each.text())
            for each in parts(node)
        ]
        return tree.Text(tuple(pieces), line(node))

    def on_as_expression(self, node: SgNode) -> Node:
        return self.block(parts(node)[:1])

    on_satisfies_expression = on_as_expression

    def on_member_expression(self, node: SgNode) -> Node:
        owner, name = self.field(node, "object"), self.noted(text_of(node, "property"))
        match owner, name:
            case _, "prototype":
                return owner
            case tree.Name(name="module"), "exports":
                return tree.Name(DEFAULT_EXPORT)
            case tree.Name(name="exports" | "exports.default"), _:
                return tree.Name(f"exports.{name}")
        return tree.Member(owner, name, line(node))

    def on_subscript_expression(self, node: SgNode) -> Node:
        return tree.Index(self.field(node, "object"), self.field(node, "index"), line(node))

    def on_call_expression(self, node: SgNode) -> Node:
        new, given = node.kind() == "new_expression", node.field("arguments")
        callee = self.field(node, "constructor" if new else "function")
        if given and given.kind() == "template_string":  # a tag gets the values apart from the text
            text = self.lower(given)
            return text if tree.last_name(callee) in _JOINING_TAGS else tree.Block((text, NOTHING))
        if isinstance(callee, tree.Call) and isinstance(callee.callee, tree.Name) and callee.callee.name == "super":
            callee = tree.Member(callee, "constructor", line(node))
        match call := self.call(node, callee, parts(given), new=new):
            case tree.Call(callee=tree.Name(name="require"), arguments=(tree.Literal(value=str(module)),)):
                return self.imported(module)
        return call

    on_new_expression = on_call_expression

    def on_jsx_element(self, node: SgNode) -> Node:
        """A component is given to `<component>` with its properties. An element's are assigned to `<element>`."""
        tag = node.field("open_tag") or node
        attributes = tag.field_children("attribute")
        inside = [each for each in parts(node)[1:-1] if each.kind() != "jsx_text"] if tag is not node else []
        if not text_of(tag, "name")[:1].isupper():
            return tree.Block((self.block((*attributes, *inside)), NOTHING))
        properties = (*map(self._property, attributes), (tree.Literal("children"), self.block(inside)))
        given = tree.Collection(properties if inside else properties[:-1], mapping=True)
        return tree.Call(tree.Name("<component>"), (self.field(tag, "name"), given), (), line(node), line(node))

    on_jsx_self_closing_element = on_jsx_element

    def _property(self, node: SgNode) -> tuple[Node | None, Node]:
        if node.kind() != "jsx_attribute":
            return None, self.lower(node)
        return tree.Literal(parts(node)[0].text()), self.on_jsx_attribute(node)

    def on_jsx_attribute(self, node: SgNode) -> Node:
        name, *value = parts(node)
        return tree.Assign(
            tree.Member(tree.Name("<element>"), self.noted(name.text()), line(node)), self.block(value), line(node)
        )

    def on_unary_expression(self, node: SgNode) -> Node:
        operator, operand = text_of(node, "operator"), self.field(node, "argument")
        if operator == "typeof":
            return tree.Call(tree.Name("typeof"), (operand,), (), line(node), line(node))
        return tree.Not(operand) if operator == "!" else tree.Block((operand, NOTHING))

    def on_update_expression(self, node: SgNode) -> Node:
        return tree.Assign(self.field(node, "argument"), NOTHING, line(node), declares=False)

    def on_array(self, node: SgNode) -> Node:
        return self.sequence(parts(node), ("spread_element", "rest_pattern"))

    on_array_pattern = on_array

    def on_object(self, node: SgNode) -> Node:
        return tree.Collection(tuple(self._entry(each) for each in parts(node)), mapping=True)

    on_object_pattern = on_object

    def _entry(self, node: SgNode) -> tuple[Node | None, Node]:
        match node.kind():
            case "pair" | "shorthand_property_identifier" if (text_of(node, "key") or node.text()) == _HTML:
                held = tree.Member(tree.Name("<element>"), self.noted("innerHTML"), line(node))
                return tree.Literal(_HTML), tree.Assign(held, self.lower(node.field("value") or node), line(node))
            case "pair" | "pair_pattern":
                return self.field(node, "key"), self.field(node, "value")
            case "method_definition":
                return tree.Literal(text_of(node, "name")), self.on_function_expression(node)
            case "object_assignment_pattern":
                return tree.Literal(text_of(node, "left")), self.field(node, "left")
            case "spread_element" | "rest_pattern":
                return None, self.lower(node)
        return tree.Literal(node.text()), self.lower(node)

    def on_assignment_pattern(self, node: SgNode) -> Node:
        return self.field(node, "left")

    def on_variable_declarator(self, node: SgNode) -> Node:
        return tree.Assign(self.field(node, "name"), self.field(node, "value"), line(node))

    def on_assignment_expression(self, node: SgNode) -> Node:
        return tree.Assign(self.field(node, "left"), self.field(node, "right"), line(node), declares=False)

    def on_augmented_assignment_expression(self, node: SgNode) -> Node:
        return self.on_augmented_assignment(node, declares=False)

    def on_if_statement(self, node: SgNode) -> Node:
        return tree.If(self.field(node, "condition"), self.field(node, "consequence"), self.field(node, "alternative"))

    on_ternary_expression = on_if_statement

    def on_switch_statement(self, node: SgNode) -> Node:
        subject = self.field(node, "value")
        cases: list[Node] = []
        for case in parts(node.field("body")):
            test = tree.Operation("==", subject, self.field(case, "value"), line(case))
            body = self.block(case.field_children("body"))
            cases.append(tree.If(test if case.field("value") else NOTHING, body, NOTHING))
        return tree.Loop(tree.Block(tuple(cases)))

    def on_for_in_statement(self, node: SgNode) -> Node:
        return self.each(self.field(node, "left"), node.field("right"), self.field(node, "body"), line(node))

    def on_for_statement(self, node: SgNode) -> Node:
        body = tree.Block(tuple(self.field(node, name) for name in ("condition", "increment", "body")))
        return tree.Block((self.field(node, "initializer"), tree.Loop(body)))

    on_do_statement = Lowering.on_while_statement

    def on_try_statement(self, node: SgNode) -> Node:
        handler = node.field("handler")
        attempt = tree.Try(self.field(node, "body"), (self.field(handler, "body"),) if handler else ())
        return tree.Block((attempt, self.field(node, "finalizer")))

    def on_import_statement(self, node: SgNode) -> Node:
        clause, at = next(iter(parts(node)), node), line(node)
        module = self.imported((text_of(node, "source") or text_of(clause, "source"))[1:-1])
        bindings: list[tuple[str, Node]] = []
        for each in parts(clause):
            if each.kind() == "named_imports":
                bindings += [(alias, tree.Member(module, name, at)) for name, alias in _specifiers(each)]
            elif each.kind() in ("identifier", "namespace_import"):
                bindings.append((each.text().split()[-1], module))
        return tree.Block(tuple(tree.Assign(tree.Name(name), value, at) for name, value in bindings))

    def on_export_statement(self, node: SgNode) -> Node:
        at, source, declared = line(node), text_of(node, "source")[1:-1], self.field(node, "declaration")
        exported: list[tuple[str, Node]] = [(name, tree.Name(name)) for name in sorted(tree.bound_names(declared))]
        if any(each.kind() == "default" for each in node.children()):
            exported = [("default", exported[0][1] if exported else self.field(node, "value"))]
        clause = next((each for each in parts(node) if each.kind() == "export_clause"), None)
        for name, alias in _specifiers(clause):
            exported.append((alias, tree.Member(self.imported(source), name, at) if source else tree.Name(name)))
        if whole := next((each for each in parts(node) if each.kind() == "namespace_export"), None):
            exported.append((whole.text().split()[-1], self.imported(source)))
        elif source and not clause:
            self.stars.append(self.imported(source).module)
        return tree.Block((declared, *(tree.Assign(tree.Name(f"exports.{n}"), value, at) for n, value in exported)))

    def on_function_expression(self, node: SgNode) -> Node:
        single, body = node.field("parameter"), node.field("body")
        parameters, unpacking = [], []
        for position, each in enumerate([single] if single else parts(node.field("parameters"))):
            pattern = each.field("pattern") or each.field("left") or each
            name = pattern.text().replace("...", "*")
            if pattern.kind() in ("object_pattern", "array_pattern"):
                name = f"<{position}>"
                unpacking.append(tree.Assign(self.lower(pattern), tree.Name(name), line(each)))
            elif any(child.kind() in ("accessibility_modifier", "readonly") for child in each.children()):
                unpacking.append(tree.Assign(tree.Member(tree.Name("this"), name, 0), tree.Name(name), line(each)))
            parameters.append(tree.Parameter(name, each.text()))

        def lowered() -> Node:
            bare = body is not None and body.kind() != "statement_block"
            inside = tree.Return(self.lower(body), line(node)) if bare else self.lower(body)
            return tree.Block((*unpacking, inside))

        if (holder := node.parent()) and (kind := holder.kind()) in (*_HOLDERS, "object"):
            name = text_of(node, "name") if kind == "object" else text_of(holder, _HOLDERS[kind])
            self.held_as[len(self.definitions)] = f".{name}" if kind in ("pair", "object") else name
        receiver = "" if node.kind() == "arrow_function" and not self.in_class else "this"
        decorators = decorators_of(node) if self.in_class else ()
        return self.define(node, lowered, decorators, parameters=tuple(parameters), receiver=receiver)

    on_arrow_function = on_generator_function = on_function_expression

    def on_function_declaration(self, node: SgNode) -> Node:
        return self.declared(node, self.on_function_expression(node))

    on_generator_function_declaration = on_method_definition = on_function_declaration

    def on_field_definition(self, node: SgNode) -> Node:
        name = text_of(node, "property") or text_of(node, "name")
        return tree.Assign(tree.Name(name), self.field(node, "value"), line(node))

    on_public_field_definition = on_field_definition

    def on_class(self, node: SgNode) -> Node:
        heritage = [each for clause in parts(node) if clause.kind() == "class_heritage" for each in parts(clause)]
        bases = tuple(self.lower(each.field("value") or each) for each in heritage[:1])
        return self.define(node, lambda: self.block(parts(node.field("body"))), decorators_of(node), bases=bases)

    def on_class_declaration(self, node: SgNode) -> Node:
        return self.declared(node, self.on_class(node))

    on_abstract_class_declaration = on_class_declaration


def _specifiers(clause: SgNode | None) -> list[tuple[str, str]]:
    return [(text_of(each, "name"), text_of(each, "alias") or text_of(each, "name")) for each in parts(clause)]
