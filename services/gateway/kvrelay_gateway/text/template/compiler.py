"""Compiles a chat template to quicker Python than Jinja's own, which writes the same text."""

from keyword import iskeyword

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

DICT_ATTRIBUTES = frozenset(dir(dict))
_ALWAYS_SAFE = {
    "dict": ("get", "items", "keys", "values"),
    "str": ("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"),
    "LoopContext": ("index", "index0", "first", "last", "previtem", "nextitem"),
}
_TYPE_WITH = {attribute: kind for kind, safe in _ALWAYS_SAFE.items() for attribute in safe}


class Compiler(CodeGenerator):
    """Each shortcut first tests its value's type, and leaves any other type to the sandbox."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespaces = {each.name for each in node.find_all(nodes.NSRef)}
        super().visit_Template(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        key = node.attr
        if isinstance(node.node, nodes.Name) and node.node.name in self._namespaces:
            quick = f"it.__dict__[{key!r}]"
            test = f"environment.Namespace and {key!r} in it.__dict__"
        elif key in _TYPE_WITH:
            quick, test = f"it.{key}", _TYPE_WITH[key]
        elif key not in DICT_ATTRIBUTES:
            quick, test = f"it[{key!r}]", f"dict and {key!r} in it"
        else:
            super().visit_Getattr(node, frame)
            return
        self._shortcut(node.node, frame, quick, test, f"environment.getattr(it, {key!r})")

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(key := node.arg.value) is str:
            quick, test = f"it[{key!r}]", f"dict and {key!r} in it"
            self._shortcut(node.node, frame, quick, test, f"environment.getitem(it, {key!r})")
        else:
            super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        """Gives the arguments straight to the callee, where Jinja passes them on three times."""
        is_plain = not (forward_caller or node.dyn_args or node.dyn_kwargs)
        if not is_plain or any(iskeyword(each.key) for each in node.kwargs):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        self.write("environment.callee(context, ")
        self.visit(node.node, frame)
        self.write(")(")
        for argument in (*node.args, *node.kwargs):
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        if node.attr.startswith("_"):
            self.fail(f"the name {node.attr!r} is unsafe in a namespace", node.lineno)
        super().visit_NSRef(node, frame)

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        _stop_when_idle(node)
        super().visit_For(node, frame)

    def _shortcut(self, value: nodes.Expr, frame: Frame, quick: str, test: str, slow: str) -> None:
        """In these pieces of Python, `it` is the value. `test` starts with its type."""
        self.write(f"({quick} if type(it := ")
        self.visit(value, frame)
        self.write(f") is {test} else {slow})")


def _stop_when_idle(loop: nodes.For) -> None:
    """Plain Jinja has no `break`, so templates let a loop run on with nothing left to do:

        {% for i in range(n) %}{% if not ns.found %}...{% endif %}{% endfor %}

    Once for each message of a chat, that takes quadratic time. An iteration that such a flag skips
    changes nothing, so all later ones would be skipped too, and the loop can end there.
    """
    match loop:
        case nodes.For(
            iter=nodes.Call(node=nodes.Name(name="range")),  # A generator's rest could be seen.
            target=nodes.Name(name=index),
            body=[nodes.If() as branch],
            test=None,
            else_=[],
            recursive=False,
        ) if _is_flag(branch.test, unless_of=(index, "loop")):
            if not branch.body:
                branch.body.append(nodes.Break())
            elif not (branch.elif_ or branch.else_):
                branch.else_.append(nodes.Break())


def _is_flag(test: nodes.Node, unless_of: tuple[str, ...]) -> bool:
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=holder)):
            return holder not in unless_of
    return False
