# `dsenv shell` starts zsh here. zsh then reads the user's own files, and activates before its first prompt.
if [[ -n $_DSENV_ZDOTDIR ]]; then ZDOTDIR=$_DSENV_ZDOTDIR; else unset ZDOTDIR; fi
if [[ -f ${ZDOTDIR:-$HOME}/.zshenv ]]; then . ${ZDOTDIR:-$HOME}/.zshenv; fi
_dsenv_activate() {
    precmd_functions=(${precmd_functions:#_dsenv_activate})
    . "$_DSENV_ACTIVATE"
    unset _DSENV_ACTIVATE _DSENV_ZDOTDIR
}
precmd_functions+=(_dsenv_activate)
