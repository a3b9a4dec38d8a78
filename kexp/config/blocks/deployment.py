"""The `model:` block as it will be served: read from a config.json, and sharded by a profile.

This comes before interpolations are resolved, since kernels take their dtype from that block.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp.config.error_location import locating_errors
from kexp.config.groups import ConfigGroups
from kexp.config.yamlfile import read_yaml
from kexp.core.dtypes import short_name
from kexp.core.errors import InputError, NoProfileError
from kexp.core.fields import Fields
from kexp.hardware.choose import deployment_gpus, for_planning, parse_hardware
from kexp.hardware.detect import Gpu, visible_gpus
from kexp.models.model import Model
from kexp.profiles.derive import derive_profiles
from kexp.profiles.listing import Listing, ProfileOptions
from kexp.profiles.manifests import parse_manifest
from kexp.profiles.profile import Order, Profile, parse_order

FLAGS = ("lora", "stripped", "allow_low_memory", "force")
KEYS = ("gpus", "nodes", "manifest", "order", "precisions", "kv_tokens", *FLAGS)
SIXTEEN_BITS = ("bf16", "fp16")


def choose_profile(root: Fields, groups: ConfigGroups, stated: Collection[str]) -> Profile | None:
    """`stated` has the keys that the user set. A profile must agree with those."""
    deployment = root.section("deployment", KEYS)
    if (name := root.text("profile")) is None:
        if given := [key for key, value in deployment.values.items() if value]:
            raise InputError(
                f"deployment.{given[0]} is set, but no profile is. Add profile=auto.", key=f"deployment.{given[0]}"
            )
        return None
    if (model := Model.parse(root.get("model"))) is None:
        raise InputError(
            f"profile={name} needs a model. Add one, such as model.config=path/to/config.json.", key="profile"
        )
    gpus, engine = _gpus(root, deployment, groups), root.section("engine").text("name")
    if manifest := deployment.text("manifest"):
        profiles, order = read_manifest(Path(manifest).expanduser())
    else:
        precisions = list(map(str, deployment.sequence("precisions")))
        profiles, order = derive_profiles(model, engine, len(gpus), precisions, deployment.integer("kv_tokens")), {}
    fixed = {key: getattr(model, key) for key in ("tp", "ep", "precision") if f"model.{key}" in stated}
    fixed |= {"engine": engine} if engine else {}
    if name.lower() in ("auto", "default"):
        profiles = [profile for profile in profiles if not _clash(profile, fixed)]
    request = ProfileOptions(*map(deployment.flag, FLAGS))
    try:
        chosen = Listing(profiles, parse_order(deployment.section("order")) or order, gpus, request).choose(name)
    except NoProfileError as error:
        advice = (
            "" if deployment.get("gpus") else "\nTo tune one rank of a larger deployment here, set deployment.gpus."
        )
        raise NoProfileError(f"{error}{advice}") from None
    if clash := _clash(chosen, fixed):
        raise InputError(
            f"profile={name} has another {clash} than the {fixed[clash]} that is set. Drop one of them.", key="profile"
        )
    return chosen


def read_manifest(path: Path) -> tuple[list[Profile], Order]:
    content = read_yaml(path, as_text=True)
    with locating_errors(path):
        return parse_manifest(content)


def model_keys(profile: Profile, for_experts: bool = False) -> dict[str, Any]:
    """What a profile sets in the `model:` block. Of its `tp` ranks, expert parallelism takes its share first."""
    tp, ep = profile.tp or 1, profile.ep or 1
    keys: dict[str, Any] = {"tp": max(1, tp // ep) if for_experts else tp, "ep": ep}
    if profile.precision:
        keys["precision"] = precision = short_name(profile.precision)
        keys |= {"dtype": precision} if precision in SIXTEEN_BITS else {}
    if profile.kv_dtype and profile.kv_dtype != "auto":
        keys["kv_dtype"] = short_name(profile.kv_dtype)
    return keys


def _clash(profile: Profile, fixed: Mapping[str, Any]) -> str | None:
    own = model_keys(profile) | ({"engine": profile.engine.lower()} if profile.engine else {})
    return next((key for key, value in fixed.items() if own.get(key, value) != value), None)


def _gpus(root: Fields, deployment: Fields, groups: ConfigGroups) -> Sequence[Gpu]:
    hardware = parse_hardware(root.get("hardware"))
    here = [] if hardware.is_interpreter else visible_gpus()
    if not here and (root.flag("dry_run") or root.get("replay")):
        hardware = for_planning(hardware, groups.hardware())
    return deployment_gpus(hardware, here, deployment.integer("gpus"), deployment.integer("nodes"))
