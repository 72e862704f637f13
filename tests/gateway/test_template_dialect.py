"""Templates are compiled in kvrelay's own way, and write what they do in transformers."""

import random

import jinja2
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvrelay_gateway.text.template.dialect import compiled

MESSAGES = [
    {"role": "user", "content": " a,b ", "items": "own", "_private": 1, "n": {"deep": {"x": 2}}},
    {"role": "assistant", "content": "<é>", "found": True},
    {"role": "tool", "content": ""},
]


def outcome(compile_template, source):
    try:
        return compile_template(source).render(messages=MESSAGES)
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        return type(error)


@pytest.mark.parametrize(
    "body",
    [
        "{{ strftime_now('%Y') | length }}",
        "{% set n = namespace(dict(a=1), b=2) %}{% set n.a = n.a + n.b %}{{ n.a }}{{ n['b'] }}",
        "\n  {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}\n{% break %}",
        "{{ dict.fromkeys('aba') | list }}",
        "{{ {'b': '<é>', 'a': 1} | tojson(separators=(',', ':'), sort_keys=True) }}",
        "{{ m.role }}{{ m['role'] }}{{ m.absent }}{{ m['absent'] }}{{ m._private }}",
        "{{ m.items is callable }}{{ m['items'] is callable }}{{ m['keys'] is callable }}",
        "{{ m.n.deep['x'] if m.n }}",
        "{{ m.absent.deep }}",
        "{{ m[m.role] }}{{ {'user': m.role}[m.role] }}{{ messages[0].role }}{{ m.content[1:] }}",
        "{{ m.content.strip().split(',') }}{{ m.get('absent', m.role) }}{{ m.content['upper']() }}",
        "{% for a in messages if a.role == m.role %}{{ a.content }}{% endfor %}",
        "{% macro f(a, b=m.role) %}{{ a.role }}{{ b }}{{ kwargs }}{% endmacro %}{{ f(m, c=1) }}",
        "{% macro f() %}({{ caller() }}){% endmacro %}{% call f() %}{{ m.role }}{% endcall %}",
        "{% macro f() %}<{% endmacro %}{% autoescape true %}{{ f() }}{% endautoescape %}",
        "{% macro f() %}{% endmacro %}{{ f(1) }}",
        "{{ m.pop('role') }}",
        "{{ m['update']({}) }}",
        "{{ m.__class__() }}",
        "{{ '{0.__class__.__name__}'.format(m) }}",
        "{{ range(10 ** 9) | length }}",
        "{{ loop.index }}{{ loop.last }}{{ loop.previtem }}{{ loop.nextitem.role }}",
        "{{ {'first': 1}.first }}{{ {'split': 2}.split }}{{ messages[0].role.index('e') }}",
        "{{ m.content.get }}{{ [m].keys }}{{ m.absent.strip() }}",
        "{% set n = namespace(get=1) %}{% set n.a = n.get %}{{ n.a }}{{ n.b }}{{ n.__dict__ }}",
        "{% set n = namespace() %}{% set n.role = 1 %}{% set n = m %}{{ n.role }}",
        "{% set n = namespace() %}{% set n.pop = 1 %}{% set n = m %}{{ n.pop('role') }}",
        "{% set n = namespace(m.n or {}) %}{% set n.deep = 1 %}{{ n.deep }}{{ m.n }}",
        "{% set m.role = 1 %}",
        "{{ dict(class=1) }}{{ dict(**{'a': 2}) }}{{ range(*[2]) | list }}",
        "{{ m.role() }}",
        "{{ m.get(m.get('absent', 'role'), messages[0].n.deep.x).upper().split(sep='E') }}",
        "{% for a in [[1], 2] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}",
        "{% set c = cycler(1, 2) %}{% set j = joiner() %}{{ c.next() }}{{ j() }}{{ j() }}",
    ],
)
def test_it_writes_or_refuses_the_same(body):
    source = f"{{% for m in messages %}}{body}{{% endfor %}}"
    assert outcome(compiled, source) == outcome(_compile_jinja_template, source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ namespace(__class__=1) }}",
        "{{ namespace({'_private': 1}) }}",
        "{% set n = namespace() %}{% set n.__dict__ = messages[0] %}",
        "{% set n = namespace() %}{% set n.__html__ %}text{% endset %}",
        "{% set n = namespace() %}{% set n.a, n.__class__ = 1, 2 %}",
    ],
)
def test_a_namespace_takes_no_private_name(source):
    with pytest.raises(jinja2.TemplateError, match="is unsafe in a namespace"):
        compiled(source).render(messages=MESSAGES)


def test_a_loop_that_waits_on_a_flag_writes_the_same():
    rng = random.Random(0)
    tests = ["ns.found", "not ns.found", "i.real", "not i.real", "loop.first", "not loop.last"]
    tests += ["not ns.found or i == 4", "i == 2"]
    bodies = ["", "{{ i }}", "{{ i }}{% set ns.found = i > 1 %}", "{% set ns.found = i < 3 %}."]

    def branch(tag):
        return f"{{% {tag} {rng.choice(tests) * (tag != 'else')} %}}{rng.choice(bodies)}"

    for _ in range(500):
        branches = branch("if") + "".join(branch(t) for t in ("elif", "else") if rng.random() < 0.5)
        source = (
            f"{{% set ns = namespace(found={rng.random() < 0.5}) %}}"
            "{% set rest = range(6) | map('abs') %}"
            f"{{% for i in {rng.choice(['range(6)', 'range(6)', 'rest', 'range(6) if i'])} %}}"
            f"{branches}{{% endif %}}{rng.choice(['', '', '', *bodies])}"
            f"{rng.choice(['', '', '{% else %}none'])}{{% endfor %}}"
            "{{ ns.found }}{{ rest | list }}"
        )
        assert outcome(compiled, source) == outcome(_compile_jinja_template, source), source


@pytest.mark.parametrize("guard", ["{% if not ns.found %}", "{% if ns.found %}{% else %}"])
def test_a_loop_ends_once_its_flag_leaves_it_nothing_to_do(guard):
    body = f"{guard}{{% set ns.found = i == 2 %}}{{% endif %}}"
    source = f"{{% set ns = namespace() %}}{{% for i in range() %}}{body}{{% endfor %}}"
    numbers = iter(range(100))
    compiled(source).render(range=lambda: numbers)
    assert next(numbers) == 4
