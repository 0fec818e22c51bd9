# FederatedScope's noise formula, for comparison. It gives no privacy guarantee.
algorithm: sgdmf
sgdmf:
  calibration: formula
  require_guarantee: false
  epsilon: 4
client:
  batch_size: 64
