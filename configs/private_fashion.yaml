# Fashion-MNIST as 6,000 clients of 10 images, each protected at epsilon 2. A linear model takes one step a turn.
model: mlp
model_args: {hidden: []}
data: {dataset: fashion_mnist, num_of_clients: 6000}
server: {rounds: 100, clients_per_round: 200, test_every: 10}
client:
  batch_size: 10
  optimizer: {lr: 0.05, momentum: 0.0}
privacy: {epsilon: 2.0, delta: 1.0e-5, clip_norm: 0.3}
