# Geometry3K (Lu et al. 2021): problems with a diagram each. Training and generation are colocated on four 80 GB GPUs.
apiVersion: grpojob.dev/v1alpha1
kind: GRPOJob
metadata:
  name: geo3k
spec:
  model:
    name: Qwen/Qwen2.5-VL-7B-Instruct
  data:
    train: {path: hiyouga/geometry3k, split: train}
    eval: {path: hiyouga/geometry3k, split: test}
    promptField: problem # its <image> marks where the row's `images` go
    systemPrompt: 'Reason between <think> and </think>, and then give the answer in \boxed{}.'
    maxPromptTokens: 2048
  rollout:
    groupSize: 8
    sampling: {maxNewTokens: 2048}
  judgers:
    - name: geo3k
      replicas: 2
      handler: {builtin: geo3k}
  trainer:
    steps: 200
    promptsPerStep: 32
    learningRate: 1.0e-6
    resources:
      requests: {cpu: 16, memory: 192Gi}
      limits: {nvidia.com/gpu: 4}
  head:
    resources:
      requests: {cpu: 2, memory: 8Gi}
  evaluation: {everySteps: 50}
  checkpoint: {everySteps: 20}
  storage: {size: 400Gi}
