#!/usr/bin/env bash
# Usage: [MODEL=...] demo.sh [FLAG...]
# `make run`: a model reads a few thousand tokens of this project's manual, and answers a question about them.
# The flags go to `winnow run`, and win over ours.
set -euo pipefail

root=$(dirname "$0")/..
winnow=${WINNOW:-$root/build/winnow}

# A model of 135M parameters loses its way among tables, so the paragraph that holds the answer comes again at the end.
write_prompt() {
    printf 'Here is part of the manual of a program called winnow.\n\n'
    cat "$root/docs/models.md" "$root/docs/install.md"
    printf '\n%s\n\n' "$(sed -n '/^winnow is/,/^$/p' "$root/docs/install.md")"
    echo "In two sentences, what is winnow and where does it run?"
}

# Prints the path of a small real model: one in the cache, if the hub gives none.
find_model() {
    local name
    for name in qwen3.5-0.8b smollm2; do
        "$winnow" pull "$name" && return
        echo "Going on without $name." >&2
    done
    return 1
}

trap 'exit 130' INT # Ctrl-C in a download ends the demonstration too

model=${MODEL:-}
[[ $model != \~/* ]] || model=$HOME/${model#*/}
if [[ -z $model ]] && ! model=$(find_model); then
    echo "No model could be had from the hub. Timing qwen3.8-mini instead, with synthetic weights." >&2
    [[ $# == 0 ]] || echo "ARGS are for \`winnow run\`, and are left out." >&2
    exec "$winnow" bench -m synth:qwen3.8-mini:q2_0 --prompt 2048 --gen 64
fi

for flag in "$@"; do
    case ${flag%%=*} in -p | --prompt | -f | --file) exec "$winnow" run -m "$model" "$@" ;; esac
done
echo "Asking $(basename "$model") to read winnow's manual and say what winnow is." >&2
write_prompt | "$winnow" run -m "$model" --think off --temp 0 --seed 1 -n 400 "$@"
