"""How a `Run` follows a plan, and warns when it holds more than the plan has counted."""

from __future__ import annotations

import functools
import math
import warnings

from torch.distributed.device_mesh import DeviceMesh

from samerun._compat.torch import core, distributed
from samerun._compat.torch.tracing import tensors_in
from samerun._errors import show
from samerun._loader.step import Step
from samerun._order.schedule import Dealing
from samerun._storage.sizes import show_size
from samerun.torch._gradients.backward import LossFunction
from samerun.torch._optimizer_checks import depends_on_other_tensors
from samerun.torch._planner.blocks import ROOT
from samerun.torch._planner.costs import Costs
from samerun.torch._planner.guards import ClippingWatch, OrderGuard
from samerun.torch._planner.plan import BUILT, Plan, basis_of, shards_digest
from samerun.torch._planner.profile import numel_of
from samerun.torch._state.layout import Layout
from samerun.torch._state.offload import Offload, Room, installed_offload
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import mapped
from samerun.torch._warnings import OnceWarner

_CALL = "Run()"
_UNNOTICED_SHARE = 0.01  # Of the memory. The margin takes that.


def follow(
    plan: object, state: TrainingState, rounding: str, warner: OnceWarner
) -> Following | None:
    if plan is not None:
        return Following(plan, state, rounding, warner)
    if state.model in BUILT:
        warnings.warn(
            "A memory plan has built this model, but Run was not given it, and may need more "
            "memory than planned. Pass plan= too.",
            stacklevel=3,
        )
    return None


class Following:
    def __init__(
        self, plan: object, state: TrainingState, rounding: str, warner: OnceWarner
    ) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan={show(plan)} is not a plan. Pass what plan_memory returns.")
        self._basis = basis = basis_of(plan)
        self._state, self._warner, self._choice = state, warner, basis.choice
        if state.model not in BUILT or BUILT[state.model].basis is not basis:
            raise ValueError("The model is not one that this plan has built. Pass plan.build().")
        if basis.machine.widens != (rounding == "stochastic"):
            raise ValueError(f"The plan is for another rounding. Plan with rounding={rounding!r}.")
        self.waits_for_checkpoints = not basis.choice.saves_in_background
        # The model's own parameters are in an extra's state only if it holds the model.
        in_model = {core.local(p).data_ptr() for p in state.model.parameters()}
        held = tensors_in([extra.state_dict() for extra in state.extras.values()])
        self._extras = _bytes_of([t for t in held if core.local(t).data_ptr() not in in_model])
        self._unused = basis.memory - plan.peak_bytes + basis.machine.reserve
        self.sum_memory = max(0, self._unused - self._extras) // 2
        """The most that the pairwise sum may take to save rounds."""
        self._checked: set[object] = set()
        self._largest_batch = 0
        self._order: OrderGuard | None = None
        self._clipping: ClippingWatch | None = None

    def options(
        self, mesh: DeviceMesh | None, shard_optimizer: bool
    ) -> tuple[DeviceMesh | None, bool]:
        """Return the plan's values of these two arguments of `Run`."""
        if mesh is not None or shard_optimizer:
            raise ValueError("The plan decides the sharding. Leave out mesh= and shard_optimizer=.")
        return BUILT[self._state.model].mesh, self._choice.sharding == "ZeRO-1"

    def prepare(self, layout: Layout) -> None:
        """Call on all ranks, before the state is loaded."""
        basis, state = self._basis, self._state
        on_device, in_host, in_files = basis.costs.places(self._choice)
        if (mesh := BUILT[state.model].mesh) is not None:
            self._prepare_sharded(layout, mesh)
        if not self._choice.offloaded:
            return
        reserved = []  # All ranks hold their room at once, since they may share a disk.

        def check() -> None:
            if depends_on_other_tensors(state.optimizer, widens=basis.machine.widens):
                raise ValueError(
                    f"The optimizer {type(state.optimizer).__name__} does not update each "
                    "parameter on its own, so its state cannot be offloaded. Pass plan_memory a "
                    "make_optimizer= that makes this optimizer."
                )
            if in_files:
                reserved.append(mapped.new_storage(in_files, basis.folder))

        layout.topology.comm.on_all(_CALL, check)
        if installed_offload(state.optimizer) is None:
            Offload(state.optimizer, Room(on_device, in_host, basis.folder))

    def _prepare_sharded(self, layout: Layout, mesh: DeviceMesh) -> None:
        basis, state, built = self._basis, self._state, BUILT[self._state.model]
        BUILT[state.model] = built._replace(digest=None)
        state.reshard()
        has_changed = built.digest is not None and built.digest != shards_digest(state.model)
        if any(layout.topology.comm.all_gather(_CALL, has_changed)):
            self._warner.warn(
                "changed after build",
                "The weights have changed since plan.build(), which has sharded them. Random "
                "values for shards depend on the plan and on the number of ranks. Initialise and "
                "load the weights inside make_model.",
            )
        # The user's own passes leave units gathered, and an update would not reach those.
        state.optimizer.register_step_pre_hook(lambda *_: state.reshard())
        for unit in {ROOT, *self._choice.gathered} & basis.costs.units.keys():
            distributed.stay_gathered(state.model.get_submodule(unit))
        self._clipping = ClippingWatch(state, mesh, self._warner)
        if order := basis.profile.passes.doubtful_order:
            self._order = OrderGuard(state, order)

    def guarded(self, loss_fn: LossFunction) -> LossFunction:
        return loss_fn if self._order is None else functools.partial(self._order.call, loss_fn)

    def check_step(self, step: Step, count: int, dealing: Dealing) -> None:
        """Warn before a `backward` of `count` micro-batches that may exceed the plan's memory."""
        basis, state = self._basis, self._state
        sizes = [numel_of(micro.batch) for micro in step.micro_batches]
        numel = self._largest_batch = max([self._largest_batch, *sizes])
        gradients = _bytes_of([parameter.grad for parameter in state.parameters().values()])
        if (facts := (numel, gradients, count, len(state.optimizer.state))) in self._checked:
            return
        self._checked.add(facts)
        machine, profile = basis.machine._replace(micro_batches=count), basis.profile
        parts = Costs(profile, machine, self._choice.sharding).parts(self._choice)
        trained = sum(p.nbytes for p in state.parameters().values() if p.requires_grad)
        planned = sum(p.nbytes for p in profile.parameters.values() if p.is_trained)
        moments = _bytes_of(list(state.optimizer.state.values())) * (not self._choice.offloaded)
        sums = 0.0
        if dealing.is_pairwise:
            sums = math.ceil(math.log2(count)) * trained / machine.ranks
        elif dealing.block > 1 and (basis.costs.units or machine.ranks == 1):
            sums = trained
        growth = numel / max(1, profile.batch_numel) - 1
        uncounted = {
            "extras": self._extras,
            "more micro-batches": sum(parts.values()) - basis.costs.peak(self._choice),
            "a larger micro-batch": growth * basis.costs.activation_bytes(self._choice),
            "gradients from before backward()": gradients,
            "more parameters to train": trained - planned,
            "more optimizer state": moments - parts["optimizer state"],
            "partial sums": sums,
        }
        uncounted = {name: size for name, size in uncounted.items() if size > 0}
        if sum(uncounted.values()) > self._unused + _UNNOTICED_SHARE * basis.memory:
            causes = ", ".join(f"{name} ({show_size(size)})" for name, size in uncounted.items())
            self._warner.warn(
                "over the plan",
                f"This run may need more than the plan's {show_size(basis.memory)}, which does not "
                f"count {causes}. Plan with what the run uses, or pass plan_memory as much for "
                "reserve=.",
            )

    def note_gradients(self) -> None:
        if self._clipping:
            self._clipping.note_gradients()

    def note_backward(self, is_compiled: bool | None) -> None:
        self.note_gradients()
        if is_compiled and (self._choice.recomputed or self._basis.costs.units):
            self._warner.warn(
                "compiled under a plan",
                "The loss is compiled, and the plan recomputes or shards blocks. That changes what "
                "torch.compile fuses, so another plan may give other bits. Compile the model in "
                "make_model, so that the planner leaves its blocks alone.",
            )


def _bytes_of(tree: object) -> int:
    return sum(core.local(tensor).nbytes for tensor in tensors_in(tree))
