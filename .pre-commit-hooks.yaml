- id: dsenv-check
  name: dsenv check
  description: Fail if env.lock is damaged, out of step with its inputs, or breaks the table's rules.
  entry: dsenv check
  language: python
  pass_filenames: false
  always_run: true
