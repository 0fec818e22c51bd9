# All of a user's ratings are protected together. A client has few users, so each step takes them all.
# On a file, the guarantee needs sgdmf.user_ids and sgdmf.item_ids: see docs/guides/sgdmf.md.
# The test RMSE has no noise. To see it on public or generated ratings, add privacy.log_raw_figures=true.
algorithm: sgdmf
sgdmf:
  unit: user
  epsilon: 4
  sample_rate: 1.0
client:
  local_steps: 1
