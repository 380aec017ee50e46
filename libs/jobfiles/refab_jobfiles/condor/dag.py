"""Reads a DAGMan file as a workflow.

A *splice* is another DAG file whose nodes are merged into this one. A *sub-DAG* is read only when its node starts.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from refab_common.contracts.workflows import Limit, Node, Rules, Task
from refab_common.errors import BadInput
from refab_common.escaped_bytes import escape_bytes
from refab_common.text_files.source import LARGEST_WORKFLOW, read_keeping_bytes
from refab_common.validation import checked
from refab_jobfiles.budget import STEP_BYTES
from refab_jobfiles.condor.submit import Lines, lines_until, logical_lines
from refab_jobfiles.context import (
    MissingFile,
    ReadContext,
    SourceLine,
    as_program,
    display_path,
    errors_at,
    spelling_hint,
)
from refab_jobfiles.described import Described, validated_spec

_DECLARATIONS = ("JOB", "NODE", "FINAL", "SUBDAG", "SPLICE", "SERVICE", "PROVISIONER", "SUBMIT-DESCRIPTION")
_NODE_SETTINGS = ("PARENT", "VARS", "RETRY", "SCRIPT", "PRE-SKIP", "ABORT-DAG-ON", "CATEGORY", "MAXJOBS", "PRIORITY")
_IGNORED_KEYWORDS = ("DOT", "NODE-STATUS-FILE", "JOBSTATE-LOG", "SET-JOB-ATTR", "SAVE-POINT-FILE", "ENV")
_SPLICE_PINS = ("CONNECT", "PIN-IN", "PIN-OUT")
KEYWORDS = (*_DECLARATIONS, *_NODE_SETTINGS, "DONE", "CONFIG", "INCLUDE", "REJECT", *_IGNORED_KEYWORDS, *_SPLICE_PINS)

_WORD = re.compile(r'"([^"]*)"(?=\s|$)|(\S+)')
_VARIABLE = re.compile(r'\s*+([+\w.]++)\s*=\s*"((?:[^"\\]|\\.)*)"')
# A script's macros that the workflow service fills in, each with the REFAB_ variable that it uses for that.
_SCRIPT_VARIABLES = {"$RETURN": "RETURN", "$RETRY": "RETRY", "$JOBID": "NODE_JOB", "$CLUSTERID": "NODE_JOB"}
_SCRIPT_VARIABLES |= {"$DAGID": "WORKFLOW_ID", "$DAG_STATUS": "WORKFLOW_STATUS", "$FAILED_COUNT": "FAILED_NODES"}
_MOST_SPELLING_HINTS = 20
_RESCUE_ENDINGS = [f".rescue{number:03}" for number in range(100, 0, -1)]
"""The endings of DAGMan's rescue files, the latest first. Trying each is faster than listing a large folder."""
_CONFIG = {"DAGMAN_MAX_JOBS_SUBMITTED": "max_jobs", "DAGMAN_SUBMIT_DELAY": "submit_delay"}


@dataclass(slots=True)
class _NodeDraft:
    """What the statements have said about one node so far. It becomes a `Node` when the whole file has been read."""

    keyword: str
    place: SourceLine
    file: str
    folder: Path
    text: str | None = None
    """The node's submit description, if that is written in the DAG file itself."""
    is_noop: bool = False
    """Whether it is marked NOOP, so that its scripts run but its job does not."""
    fields: dict[str, Any] = field(default_factory=dict)
    parents: dict[str, SourceLine] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)
    """The variables of `VARS ... APPEND`, which win over the submit file's own."""
    scripts: dict[str, tuple[SourceLine, list[str]]] = field(default_factory=dict)
    inner_statements: list[tuple[SourceLine, str, str]] = field(default_factory=list)
    """For a splice, the DONE and RETRY statements about its inner nodes, as a rescue file has them."""


def keyword_of(line: str) -> str:
    return line.split(None, 1)[0].upper().replace("_", "-")


def read_dag(path: Path, text: str, context: ReadContext) -> Described:
    return _DagReader(context, "").read(path, text, [])


def _words(text: str) -> list[str]:
    return [bare or quoted for quoted, bare in _WORD.findall(text)] if '"' in text else text.split()


def _integer(word: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", word):
        raise BadInput(f"{word!r} is not a whole number")
    return int(word)


class _DagReader:
    """The reader of one DAG file and the files that it includes. Each splice gets a reader of its own."""

    def __init__(self, context: ReadContext, prefix: str) -> None:
        """`prefix` is what the enclosing splices put before each node's name, such as `outer+inner+`."""
        self._context = context
        self._prefix = prefix
        self._described = Described(is_workflow=True)
        self._drafts: dict[str, _NodeDraft] = {}
        self._ignored_nodes: set[str] = set()
        self._descriptions: dict[str, tuple[SourceLine, str]] = {}
        self._rules: dict[str, Any] = {"categories": {}}
        self._limited_categories: dict[str, SourceLine] = {}
        self._included: set[Path] = set()

    def read(self, path: Path, text: str, inner_statements: list[tuple[SourceLine, str, str]]) -> Described:
        # A statement may name a node that is declared later, so the list declares all nodes before any is applied.
        for place, keyword, line in [*self._statements(logical_lines(path, text), self._context), *inner_statements]:
            with errors_at(place):
                self._apply_statement(place, keyword, line)
        described = self._described
        if not self._prefix:
            self._warn_of_rescue_file(path)
        described.rules = Rules(**self._rules)
        used = {draft.fields.get("category", "") for draft in self._drafts.values()}
        for number, (category, place) in enumerate(self._limited_categories.items()):
            if category not in used and "+" not in category:
                hint = spelling_hint(category, list(used)) if number < _MOST_SPELLING_HINTS else ""
                described.warn(place, f"no node of this file is in the category {category}, so it caps nothing{hint}")
        edges: dict[tuple[str, str], SourceLine] = {}
        for name, draft in self._drafts.items():
            with errors_at(draft.place):
                described.nodes.append(node := self._node(name, draft))
            described.places[node.name] = draft.place
            edges |= {(escape_bytes(parent), node.name): place for parent, place in draft.parents.items()}
        described.check(edges)
        splices = ((name, draft) for name, draft in self._drafts.items() if draft.keyword == "SPLICE")
        described.merge((escape_bytes(name), self._splice(name, draft)) for name, draft in splices)
        return described

    def _splice(self, name: str, draft: _NodeDraft) -> Described:
        path, text, context = self._enter(draft.place, draft.folder / draft.file, self._context)
        reader = _DagReader(replace(context, folder=draft.folder), f"{self._prefix}{name}+")
        return reader.read(path, text, draft.inner_statements)

    def _warn_of_rescue_file(self, path: Path) -> None:
        latest = next(filter(os.path.isfile, (f"{path}{ending}" for ending in _RESCUE_ENDINGS)), None)
        if latest and Path(os.path.realpath(latest)) not in self._included:
            name = os.path.relpath(latest, self._context.folder)
            line = f'INCLUDE "{name}"' if " " in name else f"INCLUDE {name}"
            advice = f"to skip the nodes that it calls done, end this file with `{line}`"
            self._described.warn(None, f"{path}: DAGMan's rescue file {latest} is not read; {advice}")

    def _enter(self, place: SourceLine, path: Path, context: ReadContext) -> tuple[Path, str, ReadContext]:
        """Opens a file that this one names. Returns its path, its text, and the context in which to read it."""
        if not os.path.isfile(path := display_path(path)):
            raise MissingFile(f"{place}: the file {path} does not exist")
        text = read_keeping_bytes(path, LARGEST_WORKFLOW)
        return path, text, replace(context, file_chain=context.including(path, place))

    def _statements(self, lines: Lines, context: ReadContext) -> Iterator[tuple[SourceLine, str, str]]:
        """Declares the nodes, follows includes, and yields the place, keyword and text of every other statement."""
        for place, line in lines:
            if not line or line.startswith("#"):
                continue
            keyword = keyword_of(line)
            words = _words(line)[1:]
            if keyword == "INCLUDE" and len(words) == 1:
                path, text, inner = self._enter(place, context.folder / words[0], context)
                self._included.add(inner.file_chain[-1])
                yield from self._statements(logical_lines(path, text), inner)
            elif keyword in _DECLARATIONS:
                with errors_at(place):
                    self._declare(place, keyword, words, lines)
            else:
                yield place, keyword, line

    def _declare(self, place: SourceLine, keyword: str, words: list[str], lines: Lines) -> None:
        if keyword == "SUBDAG" and (not words or words.pop(0).upper() != "EXTERNAL"):
            raise BadInput("write SUBDAG EXTERNAL NAME FILE")
        if len(words) < 2:
            raise BadInput(f"{keyword} needs a name and a file")
        name, file, *options = words
        text = None
        if file == "{" or file.startswith("@="):
            body = lines_until(lines, "}" if file == "{" else f"@{file[2:]}", place, rest=options)
            has_queue = any(line.lower().split()[:1] == ["queue"] for line in body)
            text = "\n".join(body) + ("" if has_queue else "\nqueue")
        if keyword == "SUBMIT-DESCRIPTION":
            self._descriptions[name] = (place, text or "")
        elif keyword in ("SERVICE", "PROVISIONER"):
            self._ignored_nodes.add(name)
            self._described.warn(place, f"{keyword} has no meaning here, so the node {name} ({file}) is not run")
        elif name in self._drafts:
            raise BadInput(f"the node {name} is already on line {self._drafts[name].place.line}; rename one")
        else:
            self._context.budget.add_nodes(1)
            draft = self._drafts[name] = _NodeDraft(keyword, place, file, self._context.folder, text)
            self._apply_options(draft, options)

    def _apply_options(self, draft: _NodeDraft, options: list[str]) -> None:
        left = options[::-1]
        while left:
            match left.pop().upper(), left:
                case "DIR", [_, *_]:
                    draft.folder = Path(os.path.normpath(draft.folder / left.pop()))
                case "NOOP", _:
                    draft.is_noop = True
                case "DONE", _:
                    draft.fields["done"] = True
                case word, _ if word.startswith("#"):
                    break
                case word, _:
                    self._described.warn(draft.place, f"{word} is not DIR, NOOP or DONE, and is ignored")

    def _drafts_named(self, name: str, settings: int = 1) -> list[_NodeDraft]:
        """Returns the nodes that a statement is about. For ALL_NODES, the budget is charged `settings` for each."""
        if name.upper() == "ALL_NODES":
            self._context.budget.add_text(STEP_BYTES * settings * len(self._drafts))
            return [draft for draft in self._drafts.values() if draft.keyword not in ("FINAL", "SPLICE")]
        if name not in self._drafts and name not in self._ignored_nodes:
            raise BadInput(f"there is no node {name}{self._node_hint(name)}")
        return [self._drafts[name]] if name in self._drafts else []

    def _node_hint(self, name: str) -> str:
        return spelling_hint(name, list(self._drafts)[:5000])  # Comparing it with more names would take too long.

    def _enclosing_splice(self, name: str) -> _NodeDraft | None:
        """For a name such as `splice+node`, returns the splice."""
        outer = None if name in self._drafts else self._drafts.get(name.partition("+")[0])
        return outer if outer and outer.keyword == "SPLICE" else None

    def _apply_statement(self, place: SourceLine, keyword: str, line: str) -> None:
        written, *words = _words(line)
        upper = [word.upper() for word in words]

        def set_fields(**values: object) -> None:
            for draft in self._drafts_named(words[0]):
                draft.fields |= values

        match keyword, upper:
            case "DONE" | "RETRY", [_, *_] if splice := self._enclosing_splice(words[0]):
                inner_name = words[0].partition("+")[2]
                splice.inner_statements.append((place, keyword, " ".join([written, inner_name, *words[1:]])))
            case "PARENT", _ if "CHILD" in upper[1:-1]:
                parents, children = words[: upper.index("CHILD")], words[upper.index("CHILD") + 1 :]
                for name in (*parents, *children):
                    if name not in self._drafts:
                        kind = "parent" if name in parents else "child"
                        raise BadInput(f"the {kind} {name} is not a node{self._node_hint(name)}")
                self._context.budget.add_edges(len(parents) * len(children))
                for child in children:
                    self._drafts[child].parents |= dict.fromkeys(parents, place)
            case "VARS", [_, _, *_]:
                self._variables(place, words[0], line.split(None, 2)[2])
            case "SCRIPT", [_, _, _, *_]:
                self._script(place, words)
            case "RETRY", [_, count]:
                set_fields(retries=_integer(count))
            case "RETRY", [_, count, "UNLESS-EXIT", status]:
                set_fields(retries=_integer(count), unless_exit=_integer(status))
            case "PRE-SKIP", [_, status]:
                set_fields(pre_skip=_integer(status))
            case "ABORT-DAG-ON", [_, status] | [_, status, "RETURN", _]:
                set_fields(abort_on=_integer(status))
                if words[2:]:
                    self._described.warn(place, "RETURN is ignored: the workflow has failed if a node has")
            case "CATEGORY", [_, _]:
                set_fields(category=words[1])
            case "PRIORITY", [_, priority]:
                set_fields(priority=_integer(priority))
            case "DONE", [_]:
                set_fields(done=True)
            case "MAXJOBS", [_, count] if _integer(count) > 0:
                self._rules["categories"][words[0]] = Limit(max_jobs=int(count))
                self._limited_categories[words[0]] = place
            case "CONFIG", [_]:
                self._configure(place, self._context.folder / words[0])
            case "REJECT", _:
                raise BadInput("the file says REJECT, so it is not to be run")
            case _ if keyword in _SPLICE_PINS:
                raise BadInput(f"{written} is not supported; join the splices with PARENT and CHILD")
            case _ if keyword in _IGNORED_KEYWORDS:
                self._described.warn(place, f"{written} has no meaning here, and is ignored")
            case _ if keyword in KEYWORDS:
                raise BadInput(f"this is not a valid {written} line")
            case _:
                hint = spelling_hint(keyword, list(KEYWORDS))
                self._described.warn(place, f"{written} is not a known keyword, so its line is ignored{hint}")

    def _variables(self, place: SourceLine, name: str, text: str) -> None:
        order = re.match(r"(PREPEND|APPEND)\s+(?!=)", text, re.IGNORECASE)
        text = text[order.end() :] if order else text
        values = {}
        end = 0
        while setting := _VARIABLE.match(text, end):
            values[setting[1]] = re.sub(r'\\(["\\])', r"\1", setting[2])
            end = setting.end()
        if rest := text[end:].strip():
            raise BadInput(f'{rest[:40]!r} does not set a variable; write NAME="VALUE"')
        for draft in self._drafts_named(name, len(values)):
            if draft.keyword == "SPLICE":
                self._described.warn(place, f"{name} is a splice, so its VARS are ignored; set them in its file")
            (draft.overrides if order and order[1].upper() == "APPEND" else draft.variables).update(values)

    def _script(self, place: SourceLine, words: list[str]) -> None:
        for _ in range(2):  # DEFER and DEBUG each take two values, and may come in either order.
            if words and words[0].upper() in ("DEFER", "DEBUG"):
                self._described.warn(place, f"{words[0]} has no meaning here, and is ignored")
                words = words[3:]
        if len(words) < 3 or words[0].upper() not in ("PRE", "POST", "HOLD"):
            raise BadInput("write SCRIPT PRE|POST NODE PROGRAM [ARGUMENTS]")
        if words[0].upper() == "HOLD":
            self._described.warn(place, "SCRIPT HOLD has no meaning here, and is ignored")
        script = (place, words[2:])
        for draft in self._drafts_named(words[1], len(words)):
            draft.scripts[words[0].lower()] = script

    def _configure(self, place: SourceLine, path: Path) -> None:
        path, text, _ = self._enter(place, path, self._context)
        for place, line in logical_lines(path, text):
            key, _, value = (part.strip() for part in line.partition("="))
            if key.upper() in _CONFIG:
                with errors_at(place):
                    if _integer(value) > 0:
                        self._rules[_CONFIG[key.upper()]] = int(value)
            elif key and not key.startswith("#"):
                self._described.warn(place, f"{key} has no meaning here, and is ignored")

    def _node(self, name: str, draft: _NodeDraft) -> Node:
        fields = draft.fields | {"name": name, "parents": tuple(draft.parents), "final": draft.keyword == "FINAL"}
        for step in draft.scripts.keys() & {"pre", "post"}:
            fields[step] = self._script_task(self._prefix + name, draft, *draft.scripts[step])
        if not (draft.is_noop or draft.keyword == "SPLICE"):
            fields["file"] = self._node_file(self._prefix + name, draft)
        return checked(Node, **fields)

    def _node_file(self, full_name: str, draft: _NodeDraft) -> dict[str, object]:
        """Returns the fields of a `NodeFile`. A description that stands in the DAG itself is passed on as text."""
        place, text = (draft.place, draft.text) if draft.text else self._descriptions.get(draft.file, (None, None))
        is_workflow = draft.keyword == "SUBDAG"
        names = {} if is_workflow else {"JOB": full_name, "NODE_NAME": full_name}
        variables = {**self._context.variables, **names, **draft.variables}
        stored = (*variables.values(), *draft.overrides.values(), *self._context.overrides.values(), text or "")
        self._context.budget.add_text(STEP_BYTES * len(stored) + sum(map(len, stored)))
        return {
            "path": os.path.abspath(place.path if place else os.path.join(draft.folder, draft.file)),
            "folder": str(draft.folder),
            "variables": variables,
            "overrides": {**draft.overrides, **self._context.overrides},
            "is_workflow": is_workflow,
        } | ({"text": text, "line": place.line + 1} if place else {})

    def _script_task(self, full_name: str, draft: _NodeDraft, place: SourceLine, words: list[str]) -> Task:
        known = dict.fromkeys(("$JOB", "$NODE", "$NODE_NAME"), full_name)
        known |= {macro: f"$REFAB_{variable}" for macro, variable in _SCRIPT_VARIABLES.items()}
        known["$PRE_SCRIPT_RETURN"] = "0" if "pre" in draft.scripts else "-1"
        known["$MAX_RETRIES"] = str(draft.fields.get("retries", 0))
        for word in words:
            if re.fullmatch(r"\$[A-Z_]+", word) and word not in known:
                self._described.warn(place, f"{word} has no meaning here, and stays as it is")
        if not draft.fields.get("done"):
            self._described.expect(place, "script", draft.folder / words[0])
        self._context.budget.add_text(sum(map(len, words)))
        command = [as_program(words[0]), *(known.get(word.upper(), word) for word in words[1:])]
        return Task(spec=validated_spec(place, {"command": command, "folder": str(draft.folder), "local": True}))
