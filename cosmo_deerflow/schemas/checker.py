"""One JSON Schema: whether it is sound, whether a value fits it, and what it says of each place in a value."""

import graphlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jsonschema_rs as rs
from referencing import Registry, jsonschema
from referencing.exceptions import Unresolvable

from cosmo_deerflow.errors import one_line, quoted
from cosmo_deerflow.model.json_text import to_text
from cosmo_deerflow.schemas import MayTakeLong

Node = dict[str, Any]
PROBLEMS_TOLD = 5
MAX_BRIEF_STEPS = 5_000_000
MAX_BRIEF_PATTERNS, MAX_BRIEF_PATTERN_BYTES = 32, 200_000  # the bytes are of one that is compiled

_DIALECTS = {
    rs.Draft4Validator: (jsonschema.DRAFT4, "http://json-schema.org/draft-04/schema#"),
    rs.Draft6Validator: (jsonschema.DRAFT6, "http://json-schema.org/draft-06/schema#"),
    rs.Draft7Validator: (jsonschema.DRAFT7, "http://json-schema.org/draft-07/schema#"),
    rs.Draft201909Validator: (jsonschema.DRAFT201909, "https://json-schema.org/draft/2019-09/schema"),
    rs.Draft202012Validator: (jsonschema.DRAFT202012, "https://json-schema.org/draft/2020-12/schema"),
}
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_DEPENDENT = ("dependentSchemas", "dependencies")
# In each group, at most one keyword applies to any one member of a value.
_INTO_MEMBERS = (("properties", "additionalProperties"), ("items", "prefixItems", "additionalItems"), ("contains",))
# What these cost does not show in the schema's shape.
_UNBOUNDED = ("patternProperties", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef")
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$schema", "$id", "$comment"})
_CHECKS = {
    *("type", "enum", "const", "format", "pattern", "required", "dependentRequired", "propertyNames", "uniqueItems"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}.union(_REFS, _SAME_VALUE, _DEPENDENT, _UNBOUNDED, *_INTO_MEMBERS)


class BadSchema(Exception):
    """Values cannot be checked against the schema."""


class Checker:
    """With `briefly`, it raises MayTakeLong in place of any step that could be slow."""

    def __init__(self, text: str, briefly: bool, *, formats: bool = True) -> None:
        self.schema: Node = json.loads(text)
        self._briefly = briefly
        self._nodes: dict[int, Node] = {}
        self._in_place: dict[int, list[int]] = {}  # for each subschema, those that it applies to the very same value
        dialect = _dialect(self.schema) or rs.Draft202012Validator
        self._specification, uri = _DIALECTS[dialect]
        self._meta = {"$schema": uri}
        try:
            self._require_valid(self.schema)
            self._walk()
            self._width, self._branching = self._measure()
        except (ValueError, TypeError, AttributeError, RecursionError) as error:  # what the metaschemas let through
            raise BadSchema(f"it is malformed ({error})") from None
        nodes = self._nodes.values()
        self.names = {name for node in nodes for name in node.get("properties", ())}
        is_unbounded = any(keyword in node for node in nodes for keyword in _UNBOUNDED)
        if briefly and (is_unbounded or sum("pattern" in node for node in nodes) > MAX_BRIEF_PATTERNS):
            raise MayTakeLong
        self.require_brief(1, 0)
        linear = rs.RegexOptions(size_limit=MAX_BRIEF_PATTERN_BYTES)  # it has no look-around and no back-references
        patterns = linear if briefly else rs.FancyRegexOptions()
        try:
            self._validator = dialect(
                self.schema | self._meta, validate_formats=formats, mask="it", pattern_options=patterns, offline=True
            )
        except rs.ValidationError as error:
            if briefly:
                raise MayTakeLong from None
            if error.kind.name == "format" and error.kind.value == "regex":
                raise BadSchema(f"the pattern {quoted(error.instance)} is no regular expression of ECMA-262") from None
            raise BadSchema(f"at {path_of(error.instance_path)}: {error.message}") from None

    def require_meaning(self) -> None:
        """Refuses what JSON Schema would let pass, though it cannot be what the caller meant."""
        for node in self._nodes.values():
            if not _dialect(node):
                raise BadSchema(f"$schema {quoted(node['$schema'])} is none of drafts 4, 6, 7, 2019-09 and 2020-12")
        if _CHECKS.isdisjoint(self.schema) and (unknown := sorted(self.schema.keys() - _ANNOTATIONS)):
            raise BadSchema(f"it checks nothing: {quoted(unknown[0])} is no keyword that constrains a value")

    def require_brief(self, size: int, depth: int) -> None:
        """For a value of that many characters and levels."""
        if self._briefly and size * self._width * self._branching**depth > MAX_BRIEF_STEPS:
            raise MayTakeLong

    def problems(self, value: Any) -> list[str]:
        """Where and why `value` does not fit."""
        if self._validator.is_valid(value):
            return []
        errors = itertools.chain.from_iterable(map(_causes, self._validator.iter_errors(value)))
        return [_told(error) for error in itertools.islice(errors, PROBLEMS_TOLD)]

    def applying(self, schemas: Iterable[object]) -> list[Node]:
        """`schemas`, and all that they may apply to the same value."""
        found: dict[int, Node] = {}
        waiting = [id(schema) for schema in schemas]
        while waiting:
            if (key := waiting.pop()) in self._nodes and key not in found:
                found[key] = node = self._nodes[key]
                tests = id(node.get("not")), id(node.get("if"))
                waiting += [each for each in self._in_place[key] if each not in tests]
        return list(found.values())

    def _require_valid(self, node: Node) -> None:
        try:
            rs.meta.validate(node | self._meta)
        except rs.ValidationError as error:
            raise BadSchema(f"at {path_of(error.instance_path)}: {error.message}") from None

    def _walk(self) -> None:
        root = self._specification.create_resource(self.schema)
        inside = [(root, Registry().with_resource(root.id() or "", root).crawl().resolver(root.id() or ""))]
        referred = inside[:0]
        while inside or referred:
            is_unchecked = not inside  # a $ref may lead to a place that the metaschema took for plain data
            resource, resolver = (inside or referred).pop()
            node = resource.contents
            if isinstance(node, bool) or id(node) in self._nodes:
                continue
            if is_unchecked and not (isinstance(node, dict) and rs.meta.is_valid(node | self._meta)):
                raise BadSchema("a $ref leads to something that is not a schema")
            self._nodes[id(node)] = node
            edges = self._in_place[id(node)] = [id(each) for each in _applied_in_place(node)]
            inside += [(each, resolver.in_subresource(each)) for each in resource.subresources()]
            for ref in (node[keyword] for keyword in _REFS if keyword in node):
                try:
                    target = resolver.lookup(ref)
                except (Unresolvable, ValueError, TypeError):
                    raise BadSchema(f"$ref {quoted(ref)} is not within the schema, and none is ever fetched") from None
                edges.append(id(target.contents))
                referred.append((self._specification.create_resource(target.contents), target.resolver))

    def _measure(self) -> tuple[int, int]:
        """The most subschemas that apply to one value, and the most of those that go on into one of its members."""
        widths: dict[int, int] = {}
        branches: dict[int, int] = {}
        try:
            for key in graphlib.TopologicalSorter(self._in_place).static_order():
                node, inner = self._nodes.get(key, {}), self._in_place.get(key, ())
                widths[key] = 1 + sum(widths[each] for each in inner)
                own = sum(any(keyword in node for keyword in group) for group in _INTO_MEMBERS)
                branches[key] = own + sum(branches[each] for each in inner)
        except graphlib.CycleError:
            loop = "a $ref leads back to itself without going into a property or an item, so it would loop for ever"
            raise BadSchema(loop) from None
        return max(widths.values()), max(1, *branches.values())


def path_of(steps: Sequence[str | int]) -> str:
    return one_line("$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps), 100)


def _dialect(schema: Node) -> Any:
    try:
        return rs.validator_cls_for({"$schema": schema.get("$schema")})
    except rs.ReferencingError:
        return None


def _applied_in_place(node: Node) -> Iterator[object]:
    for keyword, value in node.items():
        if keyword in _SAME_VALUE:
            yield from value if isinstance(value, list) else [value]
        elif keyword in _DEPENDENT and isinstance(value, dict):
            yield from value.values()


def _causes(error: rs.ValidationError) -> Iterator[rs.ValidationError]:
    """Of a union, the errors of the one choice that has the value's type, as for a field that may be null."""
    choices: list[list[rs.ValidationError]] = getattr(error.kind, "context", [])
    near = [
        errors
        for errors in choices
        if not any(each.kind.name == "type" and each.instance_path == error.instance_path for each in errors)
    ]
    yield from itertools.chain.from_iterable(map(_causes, near[0])) if len(near) == 1 and near[0] else [error]


def _told(error: rs.ValidationError) -> str:
    """The library's message has `it` for the value, which could crowd out the reason."""
    why = error.message
    why = one_line(to_text(error.instance), 80) + why[2:] if why.startswith("it ") else why
    hint = {"date-time": "2026-03-01T09:30:00Z", "time": "09:30:00Z"}.get(error.kind.as_dict().get("format", ""))
    return f"at {path_of(error.instance_path)}: {one_line(why, 250)}" + (
        f", which is written as {hint}" if hint else ""
    )
