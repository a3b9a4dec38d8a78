"""Pins one Triton kernel to a table. A launch that no entry may serve goes on as it would with no pin."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from kexp.backends.triton import dynamo
from kexp.backends.triton.hook import Choice, KernelCall, LaunchHook, Run
from kexp.backends.triton.kernels import DTYPES, Arguments, dtype_of, dtypes_of, key_value
from kexp.core.errors import InputError, NoConfigError, TableWarning
from kexp.core.point import Case, Config, format_pairs, point
from kexp.core.version import __version__
from kexp.pinning.grounds import Grounds, LaunchRequest, sizes_of
from kexp.pinning.routes import KeyReader, Route, key_reader, pinned_route, unpinned_route
from kexp.tables import native
from kexp.tables.table import CACHE_SIZE, Table

CaseReader = Callable[[Arguments], Mapping[str, Any]]
OnMiss = Callable[[Case, str | None], None]
"""It is told each key that has no entry of its own, and, if no other entry serves it, the reason."""


def pin_kernel(kernel: Any, table: Table, case: CaseReader | None) -> None:
    hook = LaunchHook(kernel)
    if hook.obstacle:
        table.warn_or_raise("obstacle", f"{hook.function.__name__} is not pinned, since {hook.obstacle}")
        return
    Pin(hook, table, case).install()
    reader = getattr(case, "__code__", None)
    described = [hook.function.__qualname__, hook.list_hash, reader and (reader.co_code, reader.co_consts)]
    dynamo.renew_graphs(repr([*described, fingerprint(table)]), hook.layers)


def fingerprint(table: Table) -> str:
    """Returns text that differs between any two tables that could serve differently."""
    return repr([__version__, table.strict, native.encode(table)])


class Pin:
    """Chooses each launch's config from host values alone, so ranks agree and it is safe under CUDA graph capture."""

    def __init__(
        self, hook: LaunchHook, table: Table, case: CaseReader | None = None, on_miss: OnMiss = lambda *_: None
    ) -> None:
        self._hook, self._table, self._read_case, self._on_miss = hook, table.for_a_pin(), case, on_miss
        self._grounds, self._axes = Grounds(hook, table), [axis for axis in table.axes if axis != DTYPES]
        knobs = (knob for entry in table.entries for knob in entry.config)
        fixed = {"warmup", *knobs, *hook.constants, *getattr(hook.autotuner, "keys", ())}
        self._deciding = {*fixed, *self._axes}
        # A count of tokens is new at each step, and a choice costs thirty launches. A pruner may read any size.
        self._ranges = {axis: table.ranges_of(axis) for axis in self._axes if axis not in fixed and not hook.autotuner}
        self._forms: dict[object, tuple[KeyReader, dict[object, Route]]] = {}
        """The routes of each form of call: so many arguments by position, and these keywords in this order."""
        self._finer_routes: dict[object, Route] = {}
        if (missing := [axis for axis in self._axes if axis not in hook.names]) and case is None:
            raise InputError(
                f"{table.name} is looked up by {', '.join(missing)}, and the kernel has no argument of that name. "
                f"Say where to find it: case=lambda args: {{'{missing[0]}': ...}}"
            )
        if (tuned := table.provenance.get("target_hash")) and tuned != hook.source_hash:
            name = table.provenance.get("pins")
            table.warn_or_raise(
                "source", f"the source of {name} has changed since {table.name} was tuned. Tune it again."
            )

    def install(self) -> None:
        """Takes every later launch of the kernel, eager or compiled."""
        self._hook.when_traced = self._choose_traced
        self._hook.install(self._run())
        dynamo.follow_torch_compile()
        dynamo.hide_from_dynamo(self._hook)

    def _run(self) -> Run:
        forms, choose = self._forms, self._first_launch

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                read_key, routes = forms[(len(args), *kwargs)]
                route = routes[read_key(args, kwargs)]
            except Exception:  # the key is new, or cannot be hashed
                route = choose
            return route(args, kwargs)

        return run

    def _first_launch(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        hook, unfit = self._hook, set[Config]()
        if kwargs.get("warmup"):  # the program will launch what it gets by itself, with a grid for its own config
            return hook.unhooked(*args, **kwargs)
        call = hook.call(args, kwargs)
        while choice := self._guarded(lambda: self._choose_and_route(call, unfit)):
            hook.remember(call, choice)
            try:
                return hook.launch(call, choice)
            except Exception as error:
                # A neighbour's entry may need more shared memory at this key than the GPU has.
                if not hook.was_refused(call, choice, error):
                    raise
                unfit.add(choice.values)
        return hook.release(call)

    def _guarded(self, choose: Callable[[], Choice | None]) -> Choice | None:
        try:
            return choose()
        except (NoConfigError, TableWarning):  # the user has asked for these
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self._miss(point({}), f"kexp cannot use {self._table.name} ({cause})")
            return None

    def _choose_and_route(self, call: KernelCall, unfit: Collection[Config]) -> Choice | None:
        hook, request, again = self._hook, LaunchRequest(self._hook, call), self._first_launch
        if hook.has_programs_choice(call):
            choice = None
            self._miss(point({}), f"the program has put its own config into the cache of {hook.function.__name__}")
        else:
            choice = self._choose(request, self._case_values(call.arguments), unfit)
        request.has_read_sizes |= bool(unfit)  # CUDA refuses a grid only from some size on
        route = pinned_route(hook, call, choice, again) if choice else unpinned_route(hook, again)
        if (form := (len(call.args), *call.kwargs)) not in self._forms:
            self._forms[form] = key_reader(hook, call, self._deciding, self._ranges), {}
        read_key, routes = self._forms[form]
        key = read_key(call.args, call.kwargs)
        has_descriptor = any(hasattr(value, "block_shape") for value in call.arguments.values())
        if request.has_read_sizes or request.has_compared_sizes or self._read_case or has_descriptor:
            route = self._by_finer_key((form, key), call, route, partial(self._sizes_and_case, request.has_read_sizes))
        elif request.has_read_grid:
            route = self._by_finer_key((form, key), call, route, lambda *_: None)
        _keep(routes, key, route)
        return choice

    def _by_finer_key(self, key: object, call: KernelCall, route: Route, detail: KeyReader) -> Route:
        """Returns a route for a key that does not say enough. It adds a detail of the launch, and its grid's code."""

        def finer_key(args: Sequence[Any], kwargs: Arguments) -> object:
            return key, detail(args, kwargs), getattr(kwargs["grid"], "__code__", type(kwargs["grid"]))

        def finer_route(args: Sequence[Any], kwargs: Arguments) -> Any:
            try:
                found = self._finer_routes[finer_key(args, kwargs)]
            except Exception:
                found = self._first_launch
            return found(args, kwargs)

        _keep(self._finer_routes, finer_key(call.args, call.kwargs), route)
        return finer_route

    def _sizes_and_case(self, any_size_matters: bool, args: Sequence[Any], kwargs: Arguments) -> object:
        arguments = self._hook.call(args, kwargs).arguments
        sizes, case = sizes_of(self._hook, arguments), self._read_case(arguments) if self._read_case else {}
        return (
            sizes if any_size_matters or sizes in self._grounds.checked_sizes else None,
            *(self._ranges[axis](value) if axis in self._ranges else value for axis, value in case.items()),
            *map(dtype_of, arguments.values()),
        )

    def _choose(self, request: LaunchRequest, values: Arguments, unfit: Collection[Config] = ()) -> Choice | None:
        """`values` are those of the table's axes, which under torch.compile may stand for a range of sizes."""
        hook, table, objections = self._hook, self._table, []
        case = point({axis: key_value(values.get(axis)) for axis in self._axes})
        if DTYPES in table.axes:
            case = point(case | {DTYPES: self._dtypes(request.call.arguments)})

        def may_serve(config: Config) -> bool:
            builds = hook.choice(config, request.allowed).values not in unfit
            objection = self._grounds.objection(request, config) if builds else "Triton cannot build it here"
            if objection:
                objections.append(f"the nearest entry has {format_pairs(config)}, and {objection}")
            return not objection

        try:
            match = table.find(case, may_serve)
        except (NoConfigError, InputError) as error:
            lacking = f"{table.name} has no entry that may serve {format_pairs(case)}"
            self._miss(case, f"{lacking}: {objections[0]}" if objections else str(error), *objections[:1])
            return None
        if match.match != "exact":
            self._on_miss(case, None)
        return hook.choice(match.config, request.allowed)

    def _choose_traced(self, call: KernelCall) -> Choice | None:
        from kexp.tables.traced import SYMBOLS, at_keys, guarded, is_dynamic_size

        def choose(fixed: Collection[str]) -> Choice | None:
            args = [guarded(v) if name in fixed else v for name, v in zip(self._hook.names, call.args, strict=False)]
            known = self._hook.call(args, {k: guarded(v) if k in fixed else v for k, v in call.kwargs.items()})
            values = self._case_values(known.arguments)
            case = {axis: values.get(axis) for axis in self._axes}
            case = {axis: v if is_dynamic_size(v) else key_value(guarded(v)) for axis, v in case.items()}
            case |= {DTYPES: dtypes_of(known.arguments)} if DTYPES in self._table.axes else {}
            return self._choose(LaunchRequest(self._hook, known), at_keys(self._table, case, symbols=SYMBOLS))

        def choose_by_range() -> Choice | None:
            try:
                return choose(self._hook.constants)
            except TypeError:  # a pruner has put a symbol into a config, so each size gets a graph of its own
                return choose(self._hook.names)

        return self._guarded(choose_by_range)

    def _case_values(self, arguments: Arguments) -> Arguments:
        return {**arguments, **self._read_case(arguments)} if self._read_case else arguments

    def _miss(self, case: Case, reason: str, briefly: str = "") -> None:
        self._on_miss(case, briefly or reason)
        instead = (
            "the autotuner's choice of the kernel's own configs" if self._hook.autotuner else "what its launcher passes"
        )
        self._table.warn_or_raise("miss", reason if self._table.strict else f"{reason}; using {instead}")

    def _dtypes(self, arguments: Arguments) -> str:
        """A table that names no target was written before descriptors had a place in this axis."""
        table, dtypes = self._table, dtypes_of(arguments)
        tensors = dtypes_of({name: value for name, value in arguments.items() if hasattr(value, "dtype")})
        if tensors == dtypes or "pins" in table.provenance or all(e.case[DTYPES] != tensors for e in table.entries):
            return dtypes
        if not table.strict:
            launch = format_pairs({DTYPES: dtypes})
            table.warn_or_raise(
                "descriptors", f"{table.name} does not say its descriptors' dtypes, and serves {launch}"
            )
        return tensors


def _keep(routes: dict[Any, Route], key: object, route: Route) -> None:
    if len(routes) >= CACHE_SIZE:
        routes.clear()
    routes[key] = route
