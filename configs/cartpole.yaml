# DQN on Gymnasium's CartPole. For another task, add `--model.env.id Acrobot-v1`.
seed_everything: 0
trainer:
  max_epochs: 150 # episodes of each run
model:
  env:
    class_path: rb_torchrl.envs.GymTask
    init_args:
      id: CartPole-v1
  sampler:
    class_path: rb_torchrl.RecencyPrioritizedSampler
    init_args: {alpha: 0.5, beta: 0.5}
  capacity: 50000
  batch_size: 32
  hidden: [64, 64]
  target: q_learning
  target_period: 100
  lr: 0.0005
  gamma: 0.98
  epsilon: 1.0
  epsilon_decay: 0.97
  min_epsilon: 0.05
