algorithm: scaffold
model: mlp
model_args:
  hidden:
  - 3
  norm: batch
init_from: ''
init_except: []
init_tasks: []
seed: 0
device: cpu
test_mode: test_in_server
test_method: weighted
metrics: []
data:
  dataset: synthetic
  root: ''
  num_of_clients: 5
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
  real_values: []
  ignored_label: null
  decimal: ''
  encoding: ''
  columns: []
  missing_values: []
  text_column: text
  tokenizer: ''
  max_length: 128
  min_texts: 1
  special_tokens: false
  taskonomy:
    buildings: ''
    test_images: null
    val_images: null
    train_on_all: false
    inputs: centred
    resize: area
    half_sized_output: false
    unmasked: false
server:
  name: ''
  mixins: []
  rounds: 6
  clients_per_round: 3
  client_share: null
  random_selection: true
  test_every: 1
  test_all: true
  save_model_every: 2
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
  batch_size: 8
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
  every: 2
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
scaffold:
  server_lr: 1.0
