name: dsenv review
description: Check a dsenv lock, and put what has changed in it into the job's summary.
inputs:
  lock:
    description: The lock's path in the repository.
    default: env.lock
  base:
    description: The commit to compare with. The default is a pull request's base, or what a push has replaced.
    default: ${{ github.event.pull_request.base.sha || github.event.before }}
  online:
    description: With "true", the registries must also confirm each hash and dependency list.
    default: "false"
runs:
  using: composite
  steps:
    # -I keeps Python from importing the files of the change under review.
    - name: Install dsenv
      shell: bash
      run: |
        python3 -I -m venv "$RUNNER_TEMP/dsenv"
        "$RUNNER_TEMP/dsenv/bin/python" -I -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Check the lock
      shell: bash
      env:
        DSENV_REVIEW_LOCK: ${{ inputs.lock }}
        DSENV_REVIEW_BASE: ${{ inputs.base }}
        DSENV_REVIEW_ONLINE: ${{ inputs.online }}
      run: bash "$GITHUB_ACTION_PATH/tools/review.sh" "$RUNNER_TEMP/dsenv/bin/dsenv"
