"""Reads a kernel's source to tell whether a knob only tiles a loop or the grid.

Each value is marked with what it owes to the knob. A knob only tiles if what reaches memory, as an address, a mask or a
value, depends on it only through `start + tl.arange(0, knob)`, which is the same number however the work is tiled.
Whatever this does not follow counts against the knob. The reading holds only for tiles that divide the kernel's own: a
larger one may overrun what the launcher has promised, in ways that no source shows.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from kexp.backends.triton.kernels import layers_of, resolve, syntax_of

KNOB = "the knob's own value"
LANES = "tl.arange(0, knob)"
START = "a tile's number times the knob"
TILE = "lanes that were added to a start"
COUNT = "the number of tiles"
ALL_TILES = "that number itself, with nothing done to it"
PARTIAL = "a sum over one tile, which only adding makes whole"
MOVED = "lanes that may lie outside their tile, since they were loaded, divided or chosen"
GRID, TILE_LOOP, OTHER_LOOP = "grid", "tile loop", "other loop"
UNKNOWN_AXIS = -1
LAST_AXIS = -2  # that of a vector, even once it has been broadcast against a matrix
SWAPPED = {0: 1, 1: 0, LAST_AXIS: 0}

Index = tuple[str | int, ...]
"""A program id or a loop's counter. One that is derived by `//` or `%` has its parent as a prefix."""
Marks = frozenset[str | Index | int]
"""An integer among them is an axis of the value whose length is the knob."""
NONE: Marks = frozenset()

SHAPED = ("zeros", "full", "reshape", "view", "broadcast_to")
HINTS = ("multiple_of", "max_contiguous", "max_constancy")
BLOCKED = ("make_block_ptr", "make_tensor_descriptor")
# Only a sum may cross a tile's lanes. The result of another reduction may depend on ties, or on the lanes past the end.
REDUCTIONS = ("sum", "max", "min", "reduce", "xor_sum", "reduce_or")
ACROSS_LANES = (*REDUCTIONS[1:], "cumsum", "cumprod", "associative_scan", "sort", "flip", "softmax", "argmax", "argmin")
REARRANGING = ("permute", "expand_dims", "ravel", "broadcast", "dot_scaled")
UNFOLLOWED = ("topk", "gather", "cat", "join", "split", "interleave", "histogram", "inline_asm_elementwise")
COMBINING = ("to", "cast", "where", "trans", "sum")  # all that a tile's sum may pass through
BUILT_IN = ("min", "max", "abs", "int", "float")


class TileUse(NamedTuple):
    over_grid: bool
    extents: list[ast.expr]
    """What the tiles of its loops cover."""
    gathers: bool
    """Whether a tile may reach the addresses of another."""

    def loop_lengths(self, integers: Mapping[str, int], tile: int) -> list[int]:
        """Returns the lengths of those loops whose extent is arithmetic on the kernel's integer arguments."""
        lengths = []
        for extent in self.extents:
            if not any(isinstance(node, ast.Call) for node in ast.walk(extent)):
                with suppress(NameError, ArithmeticError):
                    lengths.append(-(-eval(ast.unparse(extent), {"__builtins__": {}}, integers) // tile))
        return lengths


class _NotTilingError(Exception):
    pass


def tiling_of(function: Any, knob: str, flags: Mapping[str, bool] | None = None) -> TileUse | None:
    """Returns how the knob tiles the kernel's work, or None if the source does not show that it does nothing else.

    `flags` are constants of the binary in question. The branches that they turn off are not read.
    """
    reader = _Reader(function.__globals__, {knob: frozenset({KNOB})}, knob)
    reader.flags.update(flags or {})
    try:
        reader.read(syntax_of(function).body)
    except (_NotTilingError, IndexError, RecursionError):  # such as `pointers.load()`, or a helper that calls itself
        return None
    for marks in reader.accesses:
        bare = [mark for mark in marks if isinstance(mark, tuple)]
        if any(one[: len(tile)] == tile[: len(one)] for one in bare for tile in reader.tiles):
            return None  # a slot for each tile, say: the launcher has sized that buffer by its own knob
        if marks & {KNOB, COUNT, LANES, START, PARTIAL}:
            return None
    if not reader.tiles or any(tile[0] == OTHER_LOOP for tile in reader.tiles):
        return None
    if len(reader.ends) > 1:  # it may work on up to the further end, which a smaller last tile would not reach
        return None
    return TileUse(reader.tiles_the_grid, reader.extents, any(MOVED in marks for marks in reader.addresses))


class _Reader:
    """Reads one function. The reader of a function that it calls shares its findings."""

    def __init__(self, scope: Mapping[str, Any], values: dict[str, Marks], knob: str | None) -> None:
        self.accesses: list[Marks] = []
        """Whatever decides which memory is accessed, or what is stored there."""
        self.addresses: list[Marks] = []
        self.ends: set[str] = set()
        """Where its tiles end, by its masks, loops, block pointers and early returns."""
        self.tiles: set[Index] = set()
        self.extents: list[ast.expr] = []
        self.flags: dict[str, bool] = {}
        self._scope, self._values, self._knob = scope, values, knob
        self._tile_loop: Index | None = None
        self._fresh: set[str] = set(values)
        """The variables that owe nothing to an earlier turn of that loop."""
        self._returns: list[list[Marks]] = []
        """The values of each `return`."""

    @property
    def tiles_the_grid(self) -> bool:
        return any(tile[0] == GRID for tile in self.tiles)

    def read(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, value=ast.expr() as value):
                    self._assign(target, value)
                case ast.AugAssign(target, operator, value):
                    self._assign(target, ast.copy_location(ast.BinOp(target, operator, value), value))
                case ast.For(ast.Name(counter), ast.Call(args=bounds), body):
                    self._read_loop(body, self._enter_loop(counter, bounds, statement.lineno))
                case ast.While(test, body):
                    self._read_loop([ast.If(test, body, [])], None)
                case ast.If(ast.Compare(left, [ast.GtE() | ast.Gt()], [right]), [ast.Return(None)], []):
                    self._read_early_return(self._marks(left), right)
                case ast.If(ast.Name(flag), body, otherwise) if flag in self.flags.keys() - self._values.keys():
                    self.read(body if self.flags[flag] else otherwise)
                case ast.If(test, body, otherwise):
                    self._read_branches(test, body, otherwise)
                case ast.Expr(value):
                    self._marks(value)
                case ast.Return(ast.Tuple(values)):
                    self._returns.append(list(map(self._marks, values)))
                case ast.Return(ast.expr() as value):
                    self._returns.append([self._marks(value)])
                case ast.Pass() | ast.Assert() | ast.Return():
                    pass
                case _:
                    raise _NotTilingError

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        for part, marks in self._unpacked(target, value):
            for name in _names_in(part):
                if not self._tile_loop or name not in _names_in(value):
                    self._fresh.add(name)
                elif KNOB in marks:  # it advances by one tile
                    marks = marks - {KNOB} if TILE in marks else _sum(marks - {KNOB}, frozenset({START}))
                elif name not in self._fresh and not self._takes_in_a_tile(name, value):
                    marks |= {self._tile_loop}  # it counts the tiles, as a pointer to each one's scale does
                self._values[name] = marks

    def _takes_in_a_tile(self, name: str, value: ast.expr) -> bool:
        """Whether an accumulator's new value owes anything to the present tile."""
        self._values[name] = NONE
        return PARTIAL in (marks := self._marks(value)) or bool(_axes(marks))

    def _unpacked(self, target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, Marks]]:
        """Returns each part of an assignment's target, with the marks of its value."""
        match target, value:
            case ast.Tuple(parts), ast.Tuple(values):
                return [(part, self._marks(one)) for part, one in zip(parts, values, strict=False)]
            case ast.Tuple(parts), ast.Call() as call if (returns := self._helper(call)) is not None:
                # A lone value may be a tuple itself. A tuple of another length is from a branch that is not compiled.
                fitting = [one * len(parts) if len(one) == 1 else one for one in returns if len(one) in (1, len(parts))]
                return [(part, NONE.union(*(one[n] for one in fitting))) for n, part in enumerate(parts)]
        return [(target, self._marks(value))]

    def _read_early_return(self, position: Marks, end: ast.expr) -> None:
        """A tile past the end may be skipped. One past a diagonal may count on both tiles being of one size."""
        self.accesses.append(position - {START} | self._marks(end))
        if START in position:
            self._note_end(end)
            if any(isinstance(mark, tuple) for mark in self._marks(end)):
                raise _NotTilingError

    def _read_branches(self, test: ast.expr, body: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> None:
        self.accesses.append(self._marks(test))
        before = dict(self._values)
        self.read(body)
        values, self._values = self._values, before
        self.read(otherwise)
        for name, marks in values.items():
            other = self._values.get(name, marks)
            self._values[name] = (marks | other) - {ALL_TILES} | (marks & other)

    def _enter_loop(self, counter: str, bounds: Sequence[ast.expr], line: int) -> Index | None:
        """Marks a loop's counter. Returns its index if the loop goes over tiles, and it must then go over all."""
        match bounds:
            case [first, end, step] if self._is_knob(step):
                self.accesses.append(self._union([first, end]))
                self.extents.append(ast.BinOp(end, ast.Sub(), first))
                self._note_end(end)
                self._values[counter] = frozenset({START})
            case _ if (count := _stop_of(bounds)) and ALL_TILES in self._marks(count):
                self._values[counter] = frozenset({(TILE_LOOP, line)})
            case _:
                self.accesses.append(self._union(bounds))
                self._values[counter] = frozenset({(OTHER_LOOP, line)})
                return None
        self.tiles.add((TILE_LOOP, line))
        return TILE_LOOP, line

    def _read_loop(self, body: Sequence[ast.stmt], tile_loop: Index | None) -> None:
        """Reads the body twice, since a pointer that is advanced at its end has a tile's start only the second time."""
        known, outer = len(self.accesses), self._tile_loop
        self._tile_loop, fresh = tile_loop or outer, self._fresh
        for _ in range(2):
            del self.accesses[known:]
            self._fresh = set() if tile_loop else fresh
            self.read(body)
        self._tile_loop, self._fresh = outer, fresh | self._fresh
        if not self._sees_one_tile:  # what the loop has accumulated is whole now
            self._values = {name: marks - {PARTIAL} for name, marks in self._values.items()}

    @property
    def _sees_one_tile(self) -> bool:
        return bool(self._tile_loop) or self.tiles_the_grid

    def _marks(self, node: ast.AST) -> Marks:
        if isinstance(node, ast.Name):
            return self._values.get(node.id, NONE)
        if extent := self._counted(node):
            self.accesses.append(self._marks(extent) & {KNOB, COUNT, START})
            self.extents.append(extent)
            self._note_end(extent)
            return frozenset({COUNT, ALL_TILES})
        return self._combined(node) - {ALL_TILES}

    def _counted(self, node: ast.AST) -> ast.expr | None:
        """Returns n if this is the number of tiles in n, rounded up."""
        match node:
            case ast.Call(function, [extent, knob]) if self._is_knob(knob) and ast.unparse(function).endswith("cdiv"):
                return extent
            case ast.BinOp(
                ast.BinOp(ast.BinOp(extent, ast.Add(), more), ast.Sub(), ast.Constant(1))
                | ast.BinOp(extent, ast.Add(), ast.BinOp(more, ast.Sub(), ast.Constant(1))),
                ast.FloorDiv(),
                knob,
            ) if self._is_knob(knob) and self._is_knob(more):
                return extent
        return None

    def _note_end(self, end: ast.expr) -> None:
        """Of what is left after a tile's start, as in `n - k * BLOCK`, the end is `n`."""
        if isinstance(end, ast.BinOp) and isinstance(end.op, ast.Sub) and START in self._marks(end.right):
            end = end.left
        self.ends.add(ast.unparse(end))

    def _combined(self, node: ast.AST) -> Marks:
        match node:
            case ast.Attribute(attr="dtype" | "type"):
                return NONE
            case ast.Attribute(value, "T"):
                return _with_axes(self._marks(value), SWAPPED)
            case ast.Attribute(value, "shape" | "numel") if _axes(self._marks(value)):
                return frozenset({KNOB})
            case ast.Subscript(value, ast.Tuple(indices)):
                kept = [place for place, index in enumerate(indices) if isinstance(index, ast.Slice)]
                return _with_axes(self._marks(value), dict(enumerate(kept)) | {LAST_AXIS: max(kept, default=0)})
            case ast.IfExp(test):
                self.accesses.append(self._marks(test) & {COUNT})
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return self._marks(left) - {COUNT}  # a helper's optional argument
            case ast.Compare(left, [operator], [right]):
                return self._compared(*((right, left) if isinstance(operator, ast.Gt | ast.GtE) else (left, right)))
            case ast.Call():
                return self._call(node)
            case ast.BinOp():
                return self._arithmetic(node)
        return self._union(ast.iter_child_nodes(node))

    def _compared(self, lower: ast.expr, upper: ast.expr) -> Marks:
        first, second = self._marks(lower), self._marks(upper)
        if PARTIAL in first | second:
            raise _NotTilingError  # it counts the tiles that are not empty, say
        if first & {TILE, LANES} and not _axes(second):
            self._note_end(upper)
        return _sum(first, second)

    def _arithmetic(self, node: ast.BinOp) -> Marks:
        first, second, operator = self._marks(node.left), self._marks(node.right), node.op
        marks = first | second
        indices = frozenset(mark for mark in marks if isinstance(mark, tuple))
        if isinstance(operator, ast.Mult) and KNOB in marks and indices:
            self.tiles |= indices
            return marks - indices - {KNOB, COUNT} | {START}
        if isinstance(operator, ast.Add):
            return _sum(first, second)
        if not isinstance(operator, ast.Sub | ast.Mult) and marks & {START, LANES}:
            return marks | {KNOB}  # the page of a tile's start, say, which the tile may outgrow
        if isinstance(operator, ast.FloorDiv | ast.Mod | ast.BitXor | ast.BitAnd | ast.RShift) and TILE in marks:
            marks |= {MOVED}
        if isinstance(operator, ast.FloorDiv | ast.Mod) and indices & first:
            return marks - indices - {COUNT} | {(*index, node.lineno, node.col_offset) for index in indices}
        return marks

    def _call(self, call: ast.Call) -> Marks:
        if (returns := self._helper(call)) is not None:
            return NONE.union(*chain.from_iterable(returns))
        called, given = resolve(call.func, self._scope), [*call.args, *(keyword.value for keyword in call.keywords)]
        layers = layers_of(called)
        aliased = getattr(layers[-1].fn if layers else called, "__name__", ast.unparse(call.func))
        name = call.func.attr if isinstance(call.func, ast.Attribute) else aliased
        receiver = self._marks(call.func)
        if name in ("program_id", "num_programs"):
            return frozenset({(GRID, ast.unparse(given[0]))})
        if name == "arange" and self._is_knob(given[-1]):
            return frozenset({LANES, LAST_AXIS})
        if name in ("load", "store") or name.startswith("atomic_"):
            return self._access(name, call, _sum(receiver, self._marks(given[0])), self._union(given[1:]))
        if name in (*SHAPED, *HINTS, *BLOCKED):
            marks = receiver | self._union(one for one in given if not self._knob_axes(one))
            axes = NONE.union(*map(self._knob_axes, given))
            if name in BLOCKED and len(axes) > 1:
                raise _NotTilingError
            if name in BLOCKED and axes:  # the lanes of a block pointer or a descriptor are in its block shape
                shape = _keywords(call).get("shape") or call.args[1]
                self._note_end(getattr(shape, "elts", ())[min(_axes(axes))])
                return _sum(marks, axes | {LANES})
            return marks if name in HINTS else marks | axes
        if name == "dot" and len(given) > 1:
            left, right = (_with_axes(self._marks(one), {0: 0, 1: 1, LAST_AXIS: 1}) for one in given[:2])
            return self._reduced(left, 1, True) | self._reduced(right, 0, True) | self._union(given[2:])
        marks = receiver | self._union(given)
        if PARTIAL in marks and name not in COMBINING:
            raise _NotTilingError  # such as an online softmax, which a first tile of only -inf turns into NaN
        if name in ("where", "minimum", "maximum") and TILE in marks:
            marks |= {MOVED}
        if name in BUILT_IN and called is None and isinstance(call.func, ast.Name):
            return marks
        if not _axes(marks):
            return marks
        return self._on_a_tile(name, call, marks, is_known=called is not None or isinstance(call.func, ast.Attribute))

    def _on_a_tile(self, name: str, call: ast.Call, marks: Marks, is_known: bool) -> Marks:
        """Marks what one of Triton's functions makes of a tile. Those that are not named here work lane by lane."""
        keywords = _keywords(call)
        written = [keywords.get("axis") or keywords.get("dim"), *call.args]
        axis = next((one.value for one in written if isinstance(one, ast.Constant) and type(one.value) is int), None)
        if not is_known or name in UNFOLLOWED or (name in ACROSS_LANES and _may_cross(marks, axis)):
            raise _NotTilingError
        if name in REDUCTIONS:
            return self._reduced(marks, axis, "keep_dims" in keywords)
        if name == "trans" and len(call.args) <= 1:
            return _with_axes(marks, SWAPPED)
        if name in ("trans", "argmax", "argmin", *REARRANGING):
            return _with_axes(marks, {})
        return marks

    def _reduced(self, marks: Marks, axis: int | None, keeps_dims: bool) -> Marks:
        axes = _axes(marks)
        if axes and _may_cross(marks, axis) and self._sees_one_tile:
            marks |= {PARTIAL}
        if axis is None:
            return marks - axes - {TILE}
        left = {one if keeps_dims or one < axis else one - 1 for one in axes - {axis, LAST_AXIS}}
        return marks - axes | left

    def _helper(self, call: ast.Call) -> list[list[Marks]] | None:
        """Reads a function of the author's where it is called, and returns its returns. Any other call gives None."""
        layers = layers_of(resolve(call.func, self._scope))
        if not layers or (function := layers[-1].fn).__module__.startswith("triton."):
            return None
        tree = syntax_of(function)
        given = dict(zip((one.arg for one in tree.args.args), call.args, strict=False))
        given |= _keywords(call)
        knob = next((name for name, value in given.items() if self._is_knob(value)), None)
        inner = _Reader(function.__globals__, {name: self._marks(value) for name, value in given.items()}, knob)
        inner.accesses, inner.tiles, inner._tile_loop = self.accesses, self.tiles, self._tile_loop
        inner.addresses = self.addresses
        inner.read(tree.body)
        self.ends |= {ast.unparse(given[end]) if end in given else end for end in inner.ends}
        return inner._returns

    def _access(self, name: str, call: ast.Call, address: Marks, rest: Marks) -> Marks:
        is_added_up = name == "atomic_add" and not _axes(rest)
        self.accesses += [address, rest - {PARTIAL} if is_added_up else rest]
        self.addresses.append(address)
        axes, keywords = _axes(address), _keywords(call)
        masks = [keywords["mask"]] if "mask" in keywords else call.args[2:3]
        checked = {one.value for one in getattr(keywords.get("boundary_check"), "elts", ()) if hasattr(one, "value")}
        is_descriptor = bool(call.args) and isinstance(call.args[0], ast.List)
        if not (name == "load" or TILE in self._union(masks) or is_descriptor or axes <= checked):
            raise _NotTilingError  # it may pad its output to whole tiles, and its reader may rely on their size
        return axes | {MOVED} if axes else NONE

    def _union(self, nodes: Iterable[ast.AST]) -> Marks:
        return NONE.union(*map(self._marks, nodes))

    def _is_knob(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == self._knob

    def _knob_axes(self, shape: ast.expr) -> Marks:
        sizes = shape.elts if isinstance(shape, ast.Tuple | ast.List) else [shape]
        return frozenset(axis for axis, size in enumerate(sizes) if self._is_knob(size))


def _stop_of(bounds: Sequence[ast.expr]) -> ast.expr | None:
    """Returns n if `range` with these bounds gives each number below n, upwards or downwards."""
    match bounds:
        case [stop] | [ast.Constant(0), stop]:
            return stop
        case [ast.BinOp(stop, ast.Sub(), ast.Constant(1)), *rest] if list(map(ast.unparse, rest)) == ["-1", "-1"]:
            return stop
    return None


def _keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {str(keyword.arg): keyword.value for keyword in call.keywords}


def _sum(first: Marks, second: Marks) -> Marks:
    """A start places one range of lanes. A second range beside it may have to cover a row."""
    marks = first | second
    if LANES in first and LANES in second:
        return marks | {KNOB}
    return marks - {LANES, START} | {TILE} if {LANES, START} <= marks else marks


def _axes(marks: Marks) -> frozenset[int]:
    return frozenset(mark for mark in marks if isinstance(mark, int))


def _with_axes(marks: Marks, moves: Mapping[int, int]) -> Marks:
    return marks - _axes(marks) | {moves.get(axis, UNKNOWN_AXIS) for axis in _axes(marks)}


def _may_cross(marks: Marks, axis: int | None) -> bool:
    """Whether work along this axis may mix a tile's lanes. None stands for all axes, or for one that is not known."""
    return axis is None or bool(_axes(marks) & {axis, UNKNOWN_AXIS, LAST_AXIS})


def _names_in(node: ast.AST) -> list[str]:
    return [one.id for one in ast.walk(node) if isinstance(one, ast.Name)]
