algorithm: fedavg
model: mlp
model_args:
  hidden:
  - 3
seed: 0
device: cpu
test_mode: test_in_server
test_method: weighted
data:
  dataset: synthetic
  root: ''
  num_of_clients: 2
  split_type: null
  alpha: 0.5
  class_per_client: 2
  min_size: 10
  data_amount: 1.0
  samples_per_client: 8
  train_test_split: null
  validation_split: 0.0
  partition_file: ''
  image_size: 4
  augment: null
  user_column: ''
  item_column: ''
  rating_column: ''
  client_column: ''
  targets: []
  features: []
  categories: []
  target_types: {}
  decimal: ''
server:
  name: ''
  rounds: 1
  clients_per_round: 2
  random_selection: true
  test_every: 1
  test_all: true
  save_model_every: 0
  batch_size: 128
  aggregation_strategy: FedAvg
  aggregation_content: all
  trim_ratio: 0.2
  clip_norm: null
  dropout_rate: 0.0
  on_client_error: raise
  turn_timeout: null
client:
  name: ''
  batch_size: 32
  test_batch_size: 128
  local_epoch: 1
  local_steps: null
  drop_last: false
  clip_grad: null
  local_test: false
  num_workers: 0
  optimizer:
    type: SGD
    lr: 0.01
    lr_type: constant
    momentum: 0.9
    weight_decay: 0.0
  minimum_learning_rate: 3.0e-05
  tasks: []
  task_str: ''
  task_weights: null
  rotate_loss: false
  lookahead: 'n'
  lookahead_step: 10
  virtual_batch_multiplier: 1
execution:
  backend: inline
  workers: null
  threads: 1
  batched: false
  address: ''
  mixed_precision: false
  state_memory_mb: 512.0
compression:
  upload: none
  ratio: 0.03
  error_feedback: true
checkpoint:
  every: null
  keep: 2
stop:
  metric: ''
  mode: auto
  target: null
  patience: null
  seconds: null
tracking:
  log_dir: .
  log_level: ERROR
ditto:
  lam: 0.1
  personal_epoch: null
fedavgm:
  server_lr: 1.0
  momentum: 0.7
feddyn:
  alpha: 0.1
fedadam:
  server_lr: 0.01
  beta1: 0.9
  beta2: 0.99
  tau: 0.001
fedyogi:
  server_lr: 0.01
  beta1: 0.9
  beta2: 0.99
  tau: 0.001
fedper:
  local_param: null
fedprox:
  mu: 0.01
fedrep:
  local_param: null
  epoch_linear: 1
  epoch_feature: null
  lr_linear: null
  lr_feature: null
  weight_decay: null
mas:
  splits: 2
  merge_rounds: null
  affinity_rounds: null
  groups: null
moon:
  mu: 0.1
  tau: 0.5
scaffold:
  server_lr: 1.0
sgdmf:
  partition: horizontal
  epsilon: 4.0
  delta: 1.0e-05
  R: 5.0
  theta: 0
  unit: rating
  calibration: accountant
  constant: 1.0
  clip_norm: 3.0
  sample_rate: 0.1
  noise_seed: null
