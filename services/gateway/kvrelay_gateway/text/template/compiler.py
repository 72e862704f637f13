"""Compiles a chat template to quicker Python than Jinja's own, which writes the same text."""

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

DICT_ATTRIBUTES = frozenset(dir(dict))


class Compiler(CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._look_up(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            self._look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        _stop_when_idle(node)
        super().visit_For(node, frame)

    def _look_up(self, holder: nodes.Expr, key: str, method: str, frame: Frame) -> None:
        """Reads a dict's key in place. Anything else goes to the sandbox's `method`."""
        name = self.temporary_identifier()
        self.write(f"({name}[{key!r}] if type({name} := ")
        self.visit(holder, frame)
        self.write(f") is dict and {key!r} in {name} else environment.{method}({name}, {key!r}))")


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
