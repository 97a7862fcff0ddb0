"""Other libraries' names for our settings, so that an error can lead to the right one.

They come from Stable-Baselines3, CleanRL, Dopamine, RLlib and Tianshou. None is accepted in place
of ours, because several have other units.
"""

# Our setting, or "" if there is none; their names; and what to know in moving over.
SYNONYMS: list[tuple[str, str, str]] = [
    ("env", "env_id env_name environment game task", ""),
    ("steps", "total_timesteps n_timesteps timesteps total_steps num_steps max_steps", ""),
    ("num_envs", "n_envs", ""),
    ("frame_stack", "n_stack stack_size", ""),
    ("capacity", "buffer_size replay_capacity replay_buffer_size memory_size", ""),
    ("learning_starts", "min_replay_history warmup warmup_steps", ""),
    ("learning_rate", "lr step_size", ""),
    ("gamma", "discount discount_factor", ""),
    ("batch_size", "train_batch_size minibatch_size", ""),
    ("n_step", "n_steps update_horizon estimation_step multi_step", ""),
    ("update_every", "train_freq train_frequency update_period", "It counts steps of all envs."),
    ("updates_per_burst", "gradient_steps", ""),
    (
        "target_every",
        "target_update_interval target_network_frequency target_update_period target_update_freq",
        "It counts steps of all envs, not updates.",
    ),
    ("target_tau", "tau", ""),
    ("epsilon_start", "exploration_initial_eps start_e eps_start", ""),
    ("epsilon_end", "exploration_final_eps end_e eps_end epsilon_train", ""),
    (
        "epsilon_steps",
        "exploration_fraction epsilon_decay_period eps_decay",
        "It is a number of steps, not a fraction of the run.",
    ),
    ("hidden", "net_arch policy_kwargs hidden_sizes hiddens", "It lists the layers' widths."),
    ("network", "features_extractor_class", ""),
    ("double", "double_q is_double", ""),
    ("prioritized", "prioritized_replay per", ""),
    ("atoms", "n_atoms num_atoms n_quantiles", ""),
    ("value_min", "v_min vmin", ""),
    ("value_max", "v_max vmax", ""),
    ("validate_every", "eval_freq eval_frequency eval_every", "It counts steps of all envs."),
    ("eval_episodes", "n_eval_episodes num_eval_episodes", ""),
    ("eval_max_steps", "eval_always_cut", "Any value above 0 cuts every episode there."),
    ("log_every", "log_interval", "It counts steps, not episodes."),
    ("checkpoint_every", "save_freq", ""),
    ("tensorboard", "tensorboard_log", "It is on or off, and writes to the run's folder."),
    ("out", "log_dir logdir output_dir save_path", ""),
    ("label", "exp_name run_name", ""),
    ("device", "cuda gpu", ""),
    ("callbacks", "callback", ""),
    ("actors", "num_workers num_actors", ""),
    ("ray_address", "ray", ""),
    ("", "policy", "The network follows from the env's observations, so leave it out."),
    ("", "verbose progress_bar", "A run shows its progress, unless train is given quiet=True."),
    ("", "optimize_memory_usage", "Each frame is always stored once, so leave it out."),
    ("", "config preset algo", "A preset or a file comes first, as in `relive train rainbow`."),
    ("", "capture_video", "After the run, use `relive eval RUN --video play.gif`."),
]


def find(name: str) -> tuple[str, str]:
    """Our name for it and a note. Both are "" if it is no one's."""
    name = name.lstrip("-").replace("-", "_").lower()
    for ours, theirs, note in SYNONYMS:
        if name in theirs.split():
            return ours, note
    return "", ""
