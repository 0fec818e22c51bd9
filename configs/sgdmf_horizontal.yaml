# Each client holds some users, and each rating is protected. Add data.root=FILE_OR_FOLDER, or the data is generated.
# On a file, the guarantee needs sgdmf.user_ids, sgdmf.item_ids and sgdmf.expected_ratings: see docs/guides/sgdmf.md.
# The test RMSE has no noise. To see it on public or generated ratings, add privacy.log_raw_figures=true.
algorithm: sgdmf
sgdmf:
  partition: horizontal
  epsilon: 4
