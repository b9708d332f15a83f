# A research agent: it searches fictional annual reports, calculates, and submits. Two GPUs; the trainer's has 80 GB.
#   On a cluster:  kubectl create configmap finance --from-file examples/finance \
#                    --from-file calculator.py=examples/calculator/tools.py
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata:
  name: finance
spec:
  model:
    name: Qwen/Qwen3-1.7B
  data:
    train: {path: train.jsonl}
    eval: {path: test.jsonl}
    systemPrompt: Find the figures, calculate the answer, and submit it.
    maxPromptTokens: 2048
  rollout:
    resources:
      limits: {nvidia.com/gpu: 1}
    sampling:
      maxNewTokens: 2048
      repetitionPenalty: 1.05  # discourages repetition in long reasoning; the trainer corrects for it
    maxContextTokens: 16384
    enforceMonotonicity: false  # the template may drop earlier reasoning, as it will when the model is served
    agent:
      tools:
        - {python: "research.py:search"}
        - {python: "calculator.py:calculator"}
        - {python: "research.py:submit"}
      doneTools: [submit]
      maxSteps: 12
      maxTimeSeconds: 600
      continueIfNotToolCall: true  # a turn with no call is answered with "Continue."
  judgers:
    - name: answer
      handler: {python: "research.py:close_enough"}
  trainer:
    steps: 40
    promptsPerStep: 16
    microBatchTokens: 8192
    resources:
      limits: {nvidia.com/gpu: 1}
  evaluation: {everySteps: 10}
  files: {configMap: finance}
