"""`kernel.target`: a Triton kernel that `run` launches by its own means, and that gets each config through a hook."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kexp.backends.triton.hook import Choice, KernelCall, LaunchHook, time_on_host
from kexp.backends.triton.kernels import DTYPES, dtypes_of, fits_a_table, key_value
from kexp.backends.triton.watching import watch_kernels
from kexp.capture.spaces import derived_configs, gaps_among, own_configs
from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Experiment
from kexp.core.plugins import is_file
from kexp.core.point import Case, Config, Point, point
from kexp.core.protocols import CaseFacts
from kexp.core.space import LISTING_LIMIT, DerivedSpace, Space
from kexp.pinning.grounds import OPTIONS, LaunchRequest


class _Launched(BaseException):
    """Stops `run` at the target's launch. No `except Exception` in between can swallow it."""


class Siblings:
    """Holds every other autotuner at its first config while `run` runs. One could tune for minutes, inside a trial.

    A reference or a baseline still tunes its own, so the held configs are kept in a cache apart.
    """

    are_held = False

    @classmethod
    def notice(cls, kernel: Any) -> None:
        hook, held = LaunchHook(kernel), dict[object, Any]()

        def run(*args: Any, **kwargs: Any) -> Any:
            if not cls.are_held:
                return hook.unhooked(*args, **kwargs)
            tuned, hook.autotuner.cache = hook.autotuner.cache, held
            try:
                return hook.hold(hook.call(args, kwargs))
            finally:
                hook.autotuner.cache = tuned

        if len(hook.configs) > 1 and not hook.obstacle:
            hook.install(run)


class Target:
    def __init__(self, kernel: Any, experiment: Experiment) -> None:
        assert experiment.kernel is not None
        assert experiment.kernel.target is not None
        self._kernel, self._name = experiment.kernel, experiment.kernel.target
        self._space = Space() if experiment.search.strategy == "autotune" else experiment.space
        self._derived = experiment.derived_space
        self.hook = LaunchHook(kernel)
        self._tuner = self.hook.autotuner
        self._choose: Callable[[KernelCall], Choice] | None = None
        self._choices: dict[object, Choice] = {}
        known = {*self.hook.names, *OPTIONS}
        block, knobs = ("derived_space", self._derived.knobs) if self._derived else ("space", experiment.space.knobs)
        if strange := [knob for knob in knobs if knob not in known]:
            knob = strange[0]
            raise InputError(f"{block}.knobs.{knob}: {self._name} has no such argument. {suggest(knob, known)}")
        self.hook.install(self._launch)
        watch_kernels(Siblings.notice)
        if experiment.hardware.is_interpreter and self._tuner:
            self._tuner.do_bench = time_on_host

    def labels(self) -> dict[str, Any]:
        """Returns what a pin needs to find the kernel in a program, and to see whether it is still the same."""
        (module, _, name), source, hook = self._name.rpartition(":"), self._kernel.source, self.hook
        return {
            "pins": f"{module or (Path(source).stem if is_file(source) else source)}:{name}",
            "target_hash": hook.source_hash,
            "list_hash": hook.list_hash,
            "architecture": hook.architecture,
            "users_space": not module and bool(self._space.knobs),
        }

    @cached_property
    def users_configs(self) -> list[Config]:
        """The configs of the experiment's space. One that is too large to list has none here."""
        space = self._space
        return list(map(space.at, range(space.size))) if space.knobs and space.size <= LISTING_LIMIT else []

    @cached_property
    def widens_space(self) -> bool:
        """Whether the autotuner varies a knob that the experiment's space leaves out. Its values are then kept."""
        rests = {Point({k: v for k, v in own.items() if k not in self._space.knobs}) for own in self.hook.configs}
        return bool(self.users_configs) and len(rests) > 1

    def own_space(self) -> Space | None:
        if not (self._tuner or self._derived) or (self._space.knobs and not self.widens_space):
            return None
        for config in self.hook.configs:
            for name, value in config.items():
                if not fits_a_table(value) and name not in self._space.knobs:
                    raise InputError(f"{self._name}: a table cannot hold {name}={value!r}. Give the YAML a space.")
        return Space.listing(self._widened(self.hook.configs))

    def run_with(self, config: Config, run: Callable[[], object]) -> object:
        def choose(call: KernelCall) -> Choice:
            if (key := (config, self.hook.cache_key(call))) not in self._choices:
                self._choices[key] = self.hook.choice(config, self.hook.allowed(call))
            return self._choices[key]

        return self._run(run, choose)

    def survey(self, case: Case, run: Callable[[], object]) -> CaseFacts:
        """Finds, from the launch's arguments, the key of this case and the configs that a pin could serve on it."""
        request = LaunchRequest(self.hook, self._call_of(run))
        arguments, record = request.call.arguments, request.record((self._derived or self._space).knobs)
        names = [*getattr(self._tuner, "keys", ()), *(axis for axis in case if arguments.get(axis) == case[axis])]
        key = {name: key_value(arguments[name]) for name in names if name in arguments}
        facts = CaseFacts(key=point(key | {DTYPES: dtypes_of(arguments)}), launch=record)
        if self._kernel.is_capture:
            facts = replace(facts, own=tuple(request.allowed))
        if self._derived:
            return self._with_derived(facts, request, record, self._derived)
        scalars = {name: key_value(value) for name, value in arguments.items() if isinstance(value, int | float | str)}
        widened = self._widened(list(request.allowed))
        users = widened if self.widens_space else self.users_configs
        excluded = self._excluded(request, record, users)
        return replace(
            facts,
            default=None if self._tuner else Point(self.hook.default_options | self.hook.defaults | scalars),
            allowed=(*widened, *facts.own) if self._tuner else None,
            excluded=excluded,
            authors_gaps=self._gaps(request, [config for config in users if config not in excluded]),
        )

    def autotune(self, run: Callable[[], object]) -> Config:
        """Returns what Triton's own autotuner chooses."""
        if not self._tuner:
            raise InputError(f"strategy=autotune needs a kernel under @triton.autotune, and {self._name} is not")
        self._tuner.cache.clear()
        self._run(run, None)
        return point(self._tuner.best_config.all_kwargs())

    def _with_derived(self, facts: CaseFacts, request: LaunchRequest, record: Point, space: DerivedSpace) -> CaseFacts:
        """Adds the derived configs that a pin could serve. Only a knob that tiles nothing is worth a warning."""
        own, configs = own_configs(request, space.knobs), derived_configs(request, space.knobs)
        excluded = self._excluded(request, record, configs)
        gaps = self._gaps(request, [config for config in configs if config not in excluded])
        left_out = {*excluded, *(() if space.gaps else gaps)}
        derived = tuple(config for config in configs if config not in left_out)
        doubts = {self._unproven(knob) for knob in space.knobs if knob not in record["same_launch"]}
        return replace(
            facts,
            default=None if self._tuner else own[0],
            allowed=(*own, *derived),
            excluded={config: reason for config, reason in excluded.items() if reason in doubts},
            derived=derived,
            authors_gaps=gaps if space.gaps else (),
        )

    def _gaps(self, request: LaunchRequest, configs: list[Config]) -> tuple[Config, ...]:
        """Returns the configs that the author has left out of a product, by the list itself or by its pruning."""
        whole = {config: self.hook.choice(config, request.allowed).values for config in configs}
        gaps = gaps_among(whole.values(), self.hook.configs) | gaps_among(whole.values(), request.allowed)
        return tuple(config for config in configs if whole[config] in gaps and whole[config] not in request.allowed)

    def _widened(self, own: list[Config]) -> list[Config]:
        if not self.widens_space:
            return own
        configs = (Point(base | config) for base in own for config in self.users_configs)
        default = [Point(own[0] | self._space.default)] if self._space.default else []
        return list(dict.fromkeys([*configs, *default]))

    def _excluded(self, request: LaunchRequest, record: Point, configs: list[Config]) -> dict[Config, str]:
        """Returns the configs that must not win, with the reasons. A capture is tuned only to be pinned."""
        choices = {config: self.hook.choice(config, request.allowed) for config in configs}
        choices = {config: choice for config, choice in choices.items() if not request.is_unchanged(choice)}
        accepted, excluded = self.hook.accepted(request.call, choices.values()), {}
        vouched = {name for constraint in self._space.constraints for name in constraint.names}
        for config, choice in choices.items():
            if choice.values not in accepted:
                excluded[config] = f"the pruning of {self._name} rules out some of the space's configs"
            elif self._kernel.is_capture and (knobs := request.unproven(choice, record, vouched)):
                excluded[config] = self._unproven(min(knobs))
        return excluded

    def _unproven(self, knob: str) -> str:
        return (
            f"some values of {knob} are not tried, since no pin would serve them: either they do not divide the "
            f"kernel's own, or the source of {self._name} does not show that they only tile a loop or the grid. If "
            "you know that they are right at every size, name the knob in space.constraints"
        )

    def _run(self, run: Callable[[], object], choose: Callable[[KernelCall], Choice] | None) -> object:
        """With nothing to choose, the kernel is left to itself."""
        self._choose, Siblings.are_held = choose, True
        try:
            return run()
        finally:
            Siblings.are_held = False

    def _launch(self, *args: Any, **kwargs: Any) -> Any:
        if self._choose is None:
            return self.hook.unhooked(*args, **kwargs)
        call = self.hook.call(args, kwargs)
        return self.hook.launch(call, self._choose(call))

    def _call_of(self, run: Callable[[], object]) -> KernelCall:
        calls: list[KernelCall] = []

        def stop(call: KernelCall) -> Choice:
            calls.append(call)
            raise _Launched

        with suppress(_Launched):
            self._run(run, stop)
        if not calls:
            raise InputError(f"run() never launched kernel.target, {self._name}")
        return calls[0]
