"""The names of spec fields in other frameworks, for validation errors and for the table in docs/migration.md."""

FRAMEWORKS = ("verl", "TRL", "NeMo-RL and Gym", "XTuner")
# Maps a spec field to its name in each of `FRAMEWORKS`. An empty string means that the framework has no equivalent.
EQUIVALENT_FIELDS: dict[str, tuple[str, str, str, str]] = {
    "model.name": ("model.path", "model", "policy.model_name", "model_path"),
    "data.train.path": ("data.train_files", "train_dataset", "", "anno_path"),
    "data.eval.path": ("data.val_files", "eval_dataset", "", ""),
    "data.promptField": ("data.prompt_key", "", "", ""),
    "data.maxPromptTokens": ("data.max_prompt_length", "", "data.max_input_seq_length", "max_prompt_length"),
    "rollout.groupSize": ("rollout.n", "num_generations", "grpo.num_generations_per_prompt", "prompt_repeat_k"),
    "rollout.sampling.maxNewTokens": (
        "data.max_response_length",
        "max_completion_length",
        "generation.max_new_tokens",
        "max_tokens",
    ),
    "rollout.sampling.repetitionPenalty": ("", "repetition_penalty", "", "repetition_penalty"),
    "rollout.maxContextTokens": (
        "rollout.max_model_len",
        "vllm_max_model_length",
        "policy.max_total_sequence_length",
        "context_length",
    ),
    "rollout.tensorParallel": (
        "rollout.tensor_model_parallel_size",
        "vllm_tensor_parallel_size",
        "vllm_cfg.tensor_parallel_size",
        "tensor_parallel_size",
    ),
    "rollout.colocate": ("hybrid_engine", "vllm_mode", "generation.colocated", ""),
    "rollout.engineArgs": ("rollout.engine_kwargs", "", "generation.vllm_kwargs", "extra_rollout_config"),
    "rollout.enforceMonotonicity": ("", "", "enforce_monotonicity", ""),
    "rollout.agent.maxSteps": (
        "multi_turn.max_assistant_turns",
        "max_tool_calling_iterations",
        "grpo.max_rollout_turns",
        "",
    ),
    "rollout.agent.continueIfNotToolCall": ("", "", "continue_if_not_tool_call", ""),
    "judgers[].handler": ("custom_reward_function", "reward_funcs", "", "reward_handler"),
    "judgers[].type": ("", "", "", "judger_type"),
    "judgers[].weight": ("", "reward_weights", "", ""),
    "algorithm.loss": ("actor.loss_agg_mode", "loss_type", "loss_fn.token_level_loss", ""),
    "algorithm.advantage": ("algorithm.adv_estimator", "scale_rewards", "grpo.use_leave_one_out_baseline", ""),
    "algorithm.clipLow": ("actor.clip_ratio_low", "epsilon", "loss_fn.ratio_clip_min", "cliprange_low"),
    "algorithm.clipHigh": ("actor.clip_ratio_high", "epsilon_high", "loss_fn.ratio_clip_max", "cliprange_high"),
    "algorithm.dualClip": ("actor.clip_ratio_c", "delta", "loss_fn.ratio_clip_c", "clip_ratio_c"),
    "algorithm.klCoef": ("actor.kl_loss_coef", "beta", "loss_fn.reference_policy_kl_penalty", "kl_loss_coef"),
    "algorithm.entropyCoef": ("actor.entropy_coeff", "entropy_coef", "", ""),
    "algorithm.updatesPerBatch": ("actor.ppo_epochs", "num_iterations", "", ""),
    "algorithm.maxRefills": ("filter_groups.max_num_gen_batches", "", "grpo.dynamic_sampling_max_gen_batches", ""),
    "algorithm.maxStaleness": ("", "", "async_grpo.max_trajectory_age_steps", ""),
    "trainer.steps": ("trainer.total_training_steps", "max_steps", "grpo.max_num_steps", ""),
    "trainer.promptsPerStep": ("data.train_batch_size", "generation_batch_size", "grpo.num_prompts_per_step", ""),
    "trainer.learningRate": ("optim.lr", "learning_rate", "optimizer.kwargs.lr", "lr"),
    "trainer.microBatchTokens": (
        "actor.ppo_max_token_len_per_gpu",
        "per_device_train_batch_size",
        "sequence_packing.train_mb_tokens",
        "pack_max_length",
    ),
    "trainer.activationCheckpointing": (
        "model.enable_gradient_checkpointing",
        "gradient_checkpointing",
        "dtensor_cfg.activation_checkpointing",
        "",
    ),
    "trainer.lora": ("model.lora_rank", "peft_config", "dtensor_cfg.lora_cfg", ""),
    "trainer.replicas": ("trainer.nnodes", "", "cluster.num_nodes", ""),
    "evaluation.everySteps": ("trainer.test_freq", "eval_steps", "grpo.val_period", "evaluate_step"),
    "checkpoint.everySteps": ("trainer.save_freq", "save_steps", "checkpointing.save_period", ""),
}


def find_equivalent_fields(name: str) -> list[str]:
    """Return the paths of the spec fields whose equivalent in some framework has `name` as its last component."""
    return [
        field_path
        for field_path, framework_paths in EQUIVALENT_FIELDS.items()
        if any(path.rpartition(".")[2] == name for path in framework_paths if path)
    ]
