"""Which models a worker's ensembles call, and which version of each, here or on another host."""

from collections.abc import Callable, Collection, Mapping

from inferbus.registry.orders import PUSH_TRIAL
from inferbus.system.errors import LoadError
from inferbus_workers.ensemble.request import StepModel
from inferbus_workers.ensemble.scheduler import EnsembleScheduler
from inferbus_workers.fleet.model import Model
from inferbus_workers.fleet.remote import RemoteSteps
from inferbus_workers.fleet.view import FleetView
from inferbus_workers.repository.ensemble_graph import Step


class EnsembleSteps:
    def __init__(
        self, models: Mapping[str, Model], view: FleetView, spans_hosts: bool, on_state_change: Callable[[], None]
    ) -> None:
        self.names: dict[str, set[str]] = {}  # by ensemble, also one that waits for its steps
        self.remote = RemoteSteps(view)
        self._models = models
        self._view = view
        self._spans_hosts = spans_hosts
        self._on_state_change = on_state_change

    def note(self, ensemble: str, steps: Collection[str]) -> None:
        self.names[ensemble] = {*steps}

    def forget(self, ensemble: str) -> Collection[str]:
        return self.names.pop(ensemble, ())

    def follow(self, changed_here: bool) -> None:
        if self.remote.refresh() or changed_here:
            self.rewire()
        for name in self.names.keys() & self._models.keys():
            for ensemble in self._models[name].ensembles:
                if ensemble.cache is not None:
                    steps = sorted(self.reachable_from(name) - {name})
                    ensemble.note_steps_elsewhere(ascii([self._elsewhere(step) for step in steps]).encode())

    def depth_of(self, name: str) -> int:
        """An ensemble is one deeper than its deepest step."""
        ensembles = self._models[name].ensembles if name in self._models else []
        return max(
            (1 + self.depth_of(step.model) for each in ensembles if not each.broken for step in each.steps), default=0
        )

    def find_step_model(self, step: Step) -> StepModel:
        model = self._models.get(step.model)
        if model is None or not model.serving:
            if self._spans_hosts and (model is None or model.wanted) and (remote := self.remote.find(step)):
                return remote
            raise LoadError(
                f"{step} did not load: {model.problem}" if model and model.problem else f"{step} is unloaded"
            )
        if (version := model.find_version(step.version)) is None:
            raise LoadError(f"{step} asks for version {step.version}; that model serves {sorted(model.versions)}")
        if isinstance(version, EnsembleScheduler) and version.broken:
            raise LoadError(f"{step} cannot run: {version.broken}")
        return version

    def rewire(self) -> None:
        """Ensembles follow their steps, the innermost first."""
        self.names = {name: steps for name, steps in self.names.items() if steps and name in self._models}
        for name in sorted(self.names, key=lambda name: len(self.reachable_from(name))):
            for ensemble in self._models[name].ensembles:
                ensemble.rewire()
        self._on_state_change()

    def reachable_from(self, name: str) -> set[str]:
        reached, frontier = set[str](), {name}
        while frontier:
            reached |= frontier
            frontier = {step for each in frontier for step in self.names.get(each, ())} - reached
        return reached

    def _elsewhere(self, step: str) -> object:
        """Workers change over one by one. What an ensemble caches meanwhile must not outlast a rollback."""
        own = self._models[step].default if step in self._models else None
        peers = [peer for peer in self._view.peers(step) if peer.default in peer.versions]
        others = {(peer.default, peer.versions[peer.default].digest) for peer in peers}
        unlike = sorted(each for each in others if each[1] and not (own and each == (own.number, own.short_digest)))
        rollout = self._view.rollout(step)
        return unlike, rollout and rollout.revision, self._view.registry.catalog.orders.get(PUSH_TRIAL)
