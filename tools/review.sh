#!/usr/bin/env bash
# The GitHub Action's work: check a lock, and add the verdict and the diff from a base commit to the job's summary.
# The variables have long names, as a project's files may use short ones.
# The one argument is the dsenv program. The exit status is that of `dsenv check`, or else that of a failed diff.
set -uo pipefail
dsenv=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

as_code() { sed 's/^/    /' "$1"; }

changes() {
    if [[ -z $DSENV_REVIEW_BASE || $DSENV_REVIEW_BASE =~ ^0+$ ]]; then
        echo "There is no commit to compare with."
        return 0
    fi
    local commit=$DSENV_REVIEW_BASE
    if ! git cat-file -e --end-of-options "$commit^{commit}" 2>/dev/null; then
        if ! git fetch --quiet --no-tags --depth=1 -- origin "$DSENV_REVIEW_BASE"; then
            echo "**The commit to compare with could not be fetched, so the changes are not known.**"
            return 3
        fi
        commit=FETCH_HEAD
    fi
    if ! git cat-file blob --end-of-options "$commit:./$DSENV_REVIEW_LOCK" >"$work/old.lock" 2>/dev/null; then
        echo "**The lock is new. Review the whole file.**"
    elif ! "$dsenv" diff --markdown -- "$work/old.lock" "$DSENV_REVIEW_LOCK" 2>"$work/error"; then
        printf '**The locks cannot be compared:**\n\n'
        as_code "$work/error"
        return 2
    fi
}

options=()
if [[ $DSENV_REVIEW_ONLINE == true ]]; then options+=(--online); fi
"$dsenv" check "${options[@]}" -- "$DSENV_REVIEW_LOCK" >"$work/check" 2>&1
status=$?
changes >"$work/changes"
of_diff=$?

{
    if ((status == 0)); then echo "## dsenv check passed"; else echo "## dsenv check failed"; fi
    echo
    as_code "$work/check"
    printf '\n## Changes\n\n'
    cat "$work/changes"
} >>"$GITHUB_STEP_SUMMARY"

# The runner obeys lines of a certain form in the log, and the lock's words are someone else's.
marker=${work##*.}$RANDOM$RANDOM
echo "::stop-commands::$marker"
cat "$work/check"
echo "::$marker::"
exit $((status ? status : of_diff))
