"""The table's cautions that concern a build of torch on some machines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dsenv.model.machine import Gpu, Machine
from dsenv.model.requirements import parse_requirement
from dsenv.table.model import Table
from dsenv.table.rows import Torch
from dsenv.table.rules import Rule


class Cautions:
    def __init__(self, table: Table, gpus: Iterable[Gpu], overrides: Sequence[str] = ()) -> None:
        """A caution whose cure is among the `overrides` does not apply."""
        overridden = {parse_requirement(text).name for text in overrides}
        self._pairs: list[tuple[Rule, Gpu]] = []
        for gpu in {(gpu.name, gpu.capability): gpu for gpu in gpus}.values():
            model = table.find_gpu(gpu.name)
            for caution in table.cautions:
                is_cured = caution.cure and caution.cure.name in overridden
                if not is_cured and (not caution.models or (model and model.name in caution.models)):
                    self._pairs.append((caution, gpu))

    @classmethod
    def of(cls, table: Table, machines: Iterable[Machine], overrides: Sequence[str]) -> Cautions:
        return cls(table, (gpu for machine in machines for gpu in machine.gpus), overrides)

    def against(self, torch: Torch) -> Iterator[tuple[Rule, Gpu]]:
        return ((caution, gpu) for caution, gpu in self._pairs if caution.when.matches({"torch": torch, "gpu": gpu}))

    def why_avoid(self, torch: Torch) -> str:
        """Return why another build of the same release is better, or ""."""
        reasons = (
            caution.explain({"torch": torch, "gpu": gpu}) for caution, gpu in self.against(torch) if caution.avoid
        )
        return next(reasons, "")

    def warnings(self, torch: Torch) -> Iterator[str]:
        for caution, gpu in dict(self.against(torch)).items():
            reason = caution.explain({"torch": torch, "gpu": gpu})
            cure = f" --override {caution.cure} mends that." if caution.cure else ""
            yield f"{reason[0].upper()}{reason[1:]}.{cure}"
