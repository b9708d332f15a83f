"""Overrides of a valid spec. pydantic and the API server must agree on whether each one is valid."""


def _override_judger(**changes):
    return {"judgers": [{"name": "math", "handler": {"builtin": "gsm8k"}} | changes]}


VALID_CASES = [
    {},
    _override_judger(type="router", replicas=4, resources={"requests": {"cpu": "500m"}}),
    _override_judger(options={"nested": {"values": [1, "text"]}}),
    {"rollout": {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "1.5Gi"}}}},
    {"head": {"resources": {"requests": {"cpu": 0.5}}}},
    {"rollout": {"engineArgs": {"max_num_seqs": 8}}},
    {"evaluation": {"sampling": {"temperature": 0}}},
    {"files": {"configMap": "rewards"}},
    {"evaluation": {"samples": 4, "sampling": {"temperature": 1}}},
    _override_judger(
        handler={"url": "https://judge.example/score", "token": {"env": "KEY", "secret": {"name": "judge"}}}
    ),
    {"rollout": {"engine": "sglang", "endpoints": ["http://sglang:30000"]}},
    {"rollout": {"enforceMonotonicity": False, "agent": {"doneTools": ["submit"], "context": {"keepTurns": 2}}}},
    {"algorithm": {"stopReasons": {"length": {"reward": -1}, "max_time": {"mask": True}}}},
    {"rollout": {"colocate": True}, "trainer": {"replicas": 2, "lora": {}}, "algorithm": {"maxStaleness": 2}},
    {"pod": {"sharedMemory": "2Gi", "tolerations": [{"operator": "Exists"}]}, "head": {"pod": {"labels": {"a": "b"}}}},
]
# Each case has a substring of its expected error message.
INVALID_CASES = [
    ({"rollout": {"num_generations": 4}}, "the equivalent field is spec.rollout.groupSize"),
    ({"rollout": {"repetition_penalty": 1.1}}, "the equivalent field is spec.rollout.sampling.repetitionPenalty"),
    ({"rollout": {"top_k": 4}}, "did you mean spec.rollout.sampling.topK?"),
    (_override_judger(judger_type="native"), "the equivalent field is spec.judgers[].type"),
    ({"pod": {"nodeselector": {}}}, "did you mean nodeSelector?"),
    ({"ttlSecondsAfterFinished": -1}, "spec.ttlSecondsAfterFinished"),
    (
        {"rollout": {"colocate": True, "tensorParallel": 2}},
        "colocate: true requires engine auto or vllm, tensorParallel: 1",
    ),
    ({"trainer": {"step": 5}}, "spec.trainer.step: unknown field; did you mean steps?"),
    ({"trainer": {"learning_rate": 0.1}}, "did you mean learningRate?"),
    ({"checkpoint": {"zzz": 1}}, "valid fields are everySteps, everySeconds, keep"),
    ({"trainer": {"steps": 0}}, "spec.trainer.steps: should be greater than or equal to 1, not 0"),
    ({"trainer": {"steps": "many"}}, "spec.trainer.steps: should be a valid integer"),
    ({"trainer": {"steps": True}}, "spec.trainer.steps: should be a valid integer"),
    ({"trainer": 5}, "spec.trainer: should be a mapping, not 5"),
    ({"model": {"name": ""}}, "spec.model.name"),
    ({"rollout": {"groupSize": 1}}, "spec.rollout.groupSize"),
    ({"rollout": {"engine": "tgi"}}, "should be 'auto', 'vllm', 'sglang' or 'transformers', not 'tgi'"),
    ({"rollout": {"sampling": {"temperature": 0}}}, "spec.rollout.sampling.temperature"),
    ({"rollout": {"sampling": {"topP": 0}}}, "spec.rollout.sampling.topP"),
    ({"head": {"resources": {"limits": {"memory": "4 GB"}}}}, "should be a Kubernetes quantity"),
    ({"head": {"resources": {"limits": {"cpu": -0.5}}}}, "should be a Kubernetes quantity"),
    ({"files": {"configMap": "a", "claimName": "b"}}, "spec.files: set exactly one of configMap and claimName"),
    (
        {"rollout": {"endpoints": ["http://vllm:8000"]}},
        "endpoints requires the servers' engine; set engine to vllm or sglang",
    ),
    (
        {"rollout": {"agent": {"context": {"keepTurns": 2}}}},
        "rewrites the token history; set enforceMonotonicity: false",
    ),
    ({"algorithm": {"stopReasons": {"long": {"mask": True}}}}, "spec.algorithm.stopReasons.long"),
    ({"algorithm": {"stopReasons": {"length": {"masks": True}}}}, "did you mean mask?"),
    (_override_judger(handler={"url": "https://user:secret@judge.example"}), "spec.judgers[0].handler.url"),
    (_override_judger(handler={"builtin": "math", "python": "a.py:b"}), "set exactly one of builtin, python and url"),
    ({"evaluation": {"samples": 4}}, "samples above 1 requires sampling.temperature above 0"),
    ({"judgers": []}, "spec.judgers"),
    ({"judgers": 2 * _override_judger()["judgers"]}, "duplicate judger name 'math'"),
    (_override_judger(type="actor"), "spec.judgers[0].type"),
    (_override_judger(type="ray.actor", replicas=4), "spec.judgers[0]: type ray.actor requires replicas: 1"),
    (_override_judger(resources={}), "type native runs in the head pod"),
    (_override_judger(handler={}), "set exactly one of builtin, python and url"),
    (_override_judger(handler={"python": "rewards.py"}), "spec.judgers[0].handler.python"),
]
