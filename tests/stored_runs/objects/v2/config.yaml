algorithm: fedavg
model: mlp
model_args:
  hidden:
  - 3
init_from: ''
seed: 0
device: cpu
test_mode: test_in_server
test_method: weighted
metrics: []
own_sections: null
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
  image_bits: null
  augment: null
  user_column: ''
  item_column: ''
  rating_column: ''
  client_column: ''
  targets: []
  features: []
  categories: []
  target_types: {}
  ignored_label: null
  decimal: ''
  encoding: ''
  columns: []
  missing_values: []
  text_column: text
  tokenizer: ''
  max_length: 128
  min_texts: 1
  taskonomy:
    buildings: ''
    test_images: null
    val_images: null
    train_on_all: false
    inputs: centred
    resize: area
    half_sized_output: false
server:
  name: ''
  mixins: []
  rounds: 1
  clients_per_round: 2
  client_share: null
  random_selection: true
  test_every: 1
  test_all: true
  save_model_every: 0
  save_model_path: ''
  batch_size: 128
  aggregation_strategy: FedAvg
  aggregation_args: {}
  mixing: none
  hostile_share: 0.2
  aggregation_content: all
  trim_ratio: 0.2
  clip_norm: null
  dropout_rate: 0.0
  on_client_error: raise
  turn_timeout: null
  min_sites: null
  reply_limit_mb: null
client:
  name: ''
  mixins: []
  batch_size: 32
  test_batch_size: 128
  local_epoch: 1
  local_steps: null
  virtual_batch_multiplier: 1
  drop_last: false
  clip_grad: null
  local_test: false
  num_workers: 0
  optimizer:
    type: SGD
    lr: 0.01
    lr_type: constant
    lr_gamma: null
    lr_step_size: 10
    momentum: 0.9
    nesterov: false
    weight_decay: 0.0
    args: {}
  minimum_learning_rate: 3.0e-05
  tasks: []
  task_str: ''
  task_weights: null
  task_weighting: fixed
  task_weighting_lr: 0.025
  output_item: null
  model_inputs: auto
  model_loss: null
  rotate_loss: false
  lookahead: 'n'
  lookahead_step: 10
execution:
  backend: inline
  workers: null
  threads: 1
  batched: false
  graphs: auto
  lanes: null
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
  sinks:
  - tensorboard
  sink_args: {}
apfl:
  alpha: 0.5
  adaptive: false
ditto:
  lam: 0.1
  personal_epoch: null
fedasync:
  concurrency: null
  alpha: 0.6
  staleness: polynomial
  decay: 0.5
  hinge: 4
  mu: 0.01
fedavgm:
  server_lr: 1.0
  momentum: 0.7
fedbabu:
  head: null
  personal_epoch: 5
  personal_lr: null
fedbuff:
  concurrency: null
  server_lr: 1.0
  exponent: 0.5
feddf:
  steps: 100
  lr: 0.001
  batch_size: 128
  temperature: 1.0
  check_share: 0.2
  check_every: 20
  patience: 40
feddyn:
  alpha: 0.1
fedexp:
  eps: 0.001
  average: true
fedlc:
  tau: 1.0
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
fedproto:
  lam: 1.0
  predict: prototype
  head: head
fedprox:
  mu: 0.01
fedrep:
  local_param: null
  epoch_linear: 1
  epoch_feature: null
  lr_linear: null
  lr_feature: null
  weight_decay: null
fedsam:
  rho: 0.1
heterofl:
  rates:
  - 1.0
  - 0.5
  - 0.25
  redraw: false
  rate_of: {}
ifca:
  clusters: 2
lgfedavg:
  global_param: null
mas:
  splits: 2
  time_budget: 2.0
  encoder_share: null
  measure: lookahead
  merge_rounds: null
  affinity_rounds: null
  groups: null
moon:
  mu: 0.1
  tau: 0.5
perfedavg:
  alpha: 0.01
pfedme:
  lam: 15.0
  personal_steps: 5
  personal_lr: 0.03
  server_lr: 1.0
powerofchoice:
  candidates: null
qfedavg:
  q: 1.0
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
  user_ids: null
  item_ids: null
  expected_ratings: null
