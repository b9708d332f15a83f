"""Derive the pods of a job from its spec. The operator creates these pods, and the driver places its actors on them."""

from dataclasses import dataclass

from grpojob_api.spec.fields import BearerToken
from grpojob_api.spec.job import Spec
from grpojob_api.spec.pod import PodSettings
from grpojob_api.spec.resources import GPU, Resources

HEAD_ROLE = "head"
TRAINER_ROLE = "trainer"
ROLLOUT_ROLE = "rollout"
JUDGER_ROLE = "judger"


@dataclass(frozen=True, kw_only=True)
class DesiredPod:
    """One pod that a job needs."""

    role: str
    name: str
    """Unique within the job. The pod's Ray node has a custom resource of this name, which pins actors to it."""
    resources: Resources
    settings: PodSettings
    tokens: tuple[BearerToken, ...] = ()
    """The credentials that this pod uses. It receives no others."""

    @property
    def is_stateful(self) -> bool:
        """Whether the pod holds training state, so that its loss ends the attempt."""
        return self.role in (HEAD_ROLE, TRAINER_ROLE)


def get_desired_pods(spec: Spec) -> list[DesiredPod]:
    """Return every pod of the job, in the order head, trainers, rollout workers, judgers."""
    judger_pods = [pod for pods in get_judger_pods(spec).values() for pod in pods]
    return [get_head_pod(spec), *get_trainer_pods(spec), *get_rollout_pods(spec), *judger_pods]


def get_head_pod(spec: Spec) -> DesiredPod:
    """Return the pod that runs the driver, the tools and the native judgers."""
    judger_tokens = [judger.handler.token for judger in spec.judgers if judger.type == "native"]
    return DesiredPod(
        role=HEAD_ROLE,
        name=HEAD_ROLE,
        resources=spec.head.resources,
        settings=spec.head.pod,
        tokens=tuple(filter(None, [spec.rollout.token, *judger_tokens])),
    )


def get_trainer_pods(spec: Spec) -> list[DesiredPod]:
    """Return the trainer pods, in replica order."""
    trainer = spec.trainer
    return [
        DesiredPod(role=TRAINER_ROLE, name=f"trainer-{replica}", resources=trainer.resources, settings=trainer.pod)
        for replica in range(trainer.replicas)
    ]


def get_rollout_pods(spec: Spec) -> list[DesiredPod]:
    """Return the rollout pods. There are none with `rollout.endpoints`, or if the engine runs in the trainer pods."""
    rollout = spec.rollout
    has_gpus = bool(rollout.resources.get_count(GPU))
    is_embedded = rollout.engine == "transformers" or (rollout.engine == "auto" and not has_gpus)
    if rollout.endpoints or is_embedded or is_colocated(spec):
        return []
    return [
        DesiredPod(role=ROLLOUT_ROLE, name=f"rollout-{replica}", resources=rollout.resources, settings=rollout.pod)
        for replica in range(rollout.replicas)
    ]


def get_judger_pods(spec: Spec) -> dict[str, list[DesiredPod]]:
    """Return the pods of each judger that runs as Ray actors, keyed by the judger's name."""
    return {
        judger.name: [
            DesiredPod(
                role=JUDGER_ROLE,
                name=f"judger-{index}-{replica}",
                resources=judger.resources or Resources(),
                settings=judger.pod,
                tokens=(judger.handler.token,) if judger.handler.token else (),
            )
            for replica in range(judger.replicas)
        ]
        for index, judger in enumerate(spec.judgers)
        if judger.type != "native"
    }


def is_colocated(spec: Spec) -> bool:
    """Return whether vLLM shares the trainers' GPUs on a cluster. By default it does if only the trainers have GPUs."""
    rollout = spec.rollout
    if rollout.colocate is not None:
        return rollout.colocate
    return rollout.can_colocate and bool(spec.trainer.resources.get_count(GPU)) and not rollout.resources.get_count(GPU)
