"""Variants that rebuild one of upstream's operators with other values in its source."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from perfkit.ascend.tools.checkout import Checkout, Edit
from perfkit.ascend.tools.package_builder import PackageBuilder, build_target
from perfkit.chips import Family, family_of
from perfkit.core.case import Case
from perfkit.core.registry import find_kernel, load_built_ins, register
from perfkit.core.rules import Arguments, Operator, soc_holding
from perfkit.core.tiling import refused_knob
from perfkit.core.variant import Variant
from perfkit.devices import find_device
from perfkit.errors import ContractError, Unavailable, format_choices, require_among

OP = "register_upstream"


@dataclass(frozen=True)
class SourceTiling:
    """The values in an operator's source that a build may change. An unset one stays as it is there."""

    cores: None = refused_knob(
        "the core count needs no build: use Variant('vendor', cores=...). For a rebuilt operator, also set "
        "ASCEND_CUSTOM_OPP_PATH in its env to the custom_op_path of that build's row"
    )

    def edits(self) -> list[Edit]:
        return []


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One of upstream's builds of an operator, for one family of chips."""

    case_type: type[Case]
    operator: Operator
    operator_of: Callable[[Arguments], Operator]
    """Returns the operator that the case class calls for these inputs."""
    family: Family
    folder: str
    tiling: type[SourceTiling]
    build: str | None = None
    own_file: str | None = None
    """A file in `folder` that only this build has."""
    commit: str | None = None
    """A commit of upstream's that has this build."""
    options: tuple[str, ...] = ()


RECIPES: list[Recipe] = []
"""Each operator's `registration.py` adds its own."""


def set_value(file: str, name: str, value: object) -> list[Edit]:
    """Return the edit that changes the one assignment to `name`, or none if `value` is None."""
    assignment = re.compile(rf"\b{re.escape(name)}\s*=(?!=)\s*([^;\n]+);")
    return [] if value is None else [Edit(file, assignment, str(value))]


def register_upstream(
    operator: str,
    checkout: str | os.PathLike[str],
    *,
    build: str | None = None,
    soc: str | None = None,
    revision: str | None = None,
    name: str | None = None,
    third_party: str | os.PathLike[str] | None = None,
    options: Sequence[str] = (),
) -> Variant:
    """Add a variant that builds upstream's operator from a checkout, once for each tiling, and return it.

    Args:
        operator: Upstream's name for it, as in `pk.ops`.
        checkout: The folder of a checkout of ops-math or ops-transformer. It is only read.
        build: Which build, if the operator has several. Unset, the one that the checkout has.
        soc: The chip, or `"A2"`, `"A3"` or `"950"`. Unset, the one that `build` is for, or else this NPU.
        revision: A commit, tag or branch. Unset, the files as they are now, or if they have another build,
            upstream's commit that has `build`.
        name: The variant's name. Unset, `upstream_` and then the build or the operator.
        third_party, options: As for `pk.PackageBuilder`.
    """
    load_built_ins()
    require_among(OP, "operator", operator, dict.fromkeys(recipe.operator.name for recipe in RECIPES))
    recipes = [recipe for recipe in RECIPES if recipe.operator.name == operator]
    require_among(OP, "build", build, dict.fromkeys([None, *(recipe.build for recipe in recipes)]))
    soc = _default_soc(recipes, build) if soc is None else soc
    recipes = [recipe for recipe in recipes if recipe.family is family_of(soc, OP)]
    wanted = [recipe for recipe in recipes if build in (None, recipe.build)]
    if not wanted:
        reason = f"expected {format_choices([recipe.build for recipe in recipes])} on {soc}"
        raise ContractError(OP, "build", build, reason)
    source = Checkout.open(OP, checkout, revision)
    held = _builds_in(source, recipes)
    if build and revision is None and len(held) == 1 and held != wanted:
        source = Checkout.open(OP, checkout, wanted[0].commit)
        held = _builds_in(source, recipes)
    if len(held) != 1 or held[0] not in wanted:
        files = " or ".join(filter(None, (recipe.own_file for recipe in wanted)))
        expected = f"{wanted[0].folder}, with {files} and no other build" if files else wanted[0].folder
        where = f"{checkout} at {revision}" if revision else checkout
        raise ContractError(OP, "checkout", where, f"expected sources that have {expected}")
    [recipe] = held
    builder = PackageBuilder(
        checkout,
        operator,
        soc,
        recipe.tiling.edits,
        revision=source.commit,
        third_party=third_party,
        options=options if isinstance(options, str) else [*recipe.options, *options],
    )
    return register(
        recipe.case_type,
        name or f"upstream_{recipe.build or operator}",
        find_kernel(recipe.case_type, "vendor", "npu", OP).function,
        recipe.tiling,
        devices="npu",
        require_build=partial(_require_served, operator, recipe.operator_of, build_target(soc, OP)),
        builder=builder,
    )


def _default_soc(recipes: Sequence[Recipe], build: str | None) -> str:
    if build and {recipe.family for recipe in recipes if recipe.build == build} == {Family.ASCEND_950}:
        return "950"
    try:
        return find_device("npu", OP).chip
    except ContractError:
        raise ContractError(OP, "soc", None, "expected the chip to build for, since no NPU is here") from None


def _builds_in(source: Checkout, recipes: Sequence[Recipe]) -> list[Recipe]:
    held = []
    for recipe in recipes:
        names = source.file_names(recipe.folder)
        if names and (recipe.own_file is None or recipe.own_file in names):
            held.append(recipe)
    return held


def _require_served(
    operator: str,
    operator_of: Callable[[Arguments], Operator],
    target: str,
    variant: Variant,
    arguments: Arguments,
) -> None:
    """A package has one operator, for one chip. For any other, CANN's would run without an error."""
    called = operator_of(arguments)
    soc = str(soc_holding(arguments[called.required[0]]))
    if (called.name, build_target(soc, called.name)) != (operator, target):
        reason = f"it is a build of {operator} for {target}, and this is {called.name} on {soc}"
        raise Unavailable(called.name, "variant", variant.label, reason)
