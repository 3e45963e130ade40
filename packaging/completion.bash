# shellcheck shell=bash
# Completion for verbena. The commands and options come from its --help.

_verbena() {
	local word=${COMP_WORDS[COMP_CWORD]} help at
	help=$("$1" --help 2>/dev/null)

	if ((COMP_CWORD == 1)); then
		mapfile -t COMPREPLY < <(compgen -W "--help --version
			$(sed -n 's/^  verbena \([a-z]*\) .*/\1/p' <<<"$help" | sort -u)" -- "$word")
		return
	fi
	if [[ ${COMP_WORDS[1]} == ls || ${COMP_WORDS[1]} == top ]]; then
		[[ $3 == --fabric || $3 == --interval ]] || mapfile -t COMPREPLY < <(compgen -W \
			"$(grep "^  verbena ${COMP_WORDS[1]} " <<<"$help" | grep -o -e '--[a-z]*')" -- "$word")
		return
	fi
	# Step over the options and their values, to the command that is to be run.
	for ((at = 2; at < COMP_CWORD; at++)); do
		case ${COMP_WORDS[at]} in
		--) ((at++)) && break ;;
		[=:]) ((at++)) ;;
		-*) [[ ${COMP_WORDS[at + 1]} == = ]] ||
			! grep -q -e "^  ${COMP_WORDS[at]} [^ ]" <<<"$help" || ((at++)) ;;
		*) break ;;
		esac
	done

	if ((at > COMP_CWORD)); then
		# Bash makes a word of the colon. With no reply, it completes the name of a file.
		[[ $3 != --device || $word == : ]] ||
			mapfile -t COMPREPLY < <(compgen -W 'ib roce iwarp link:' -- "$word")
		[[ ${COMPREPLY[*]} != link: ]] || compopt -o nospace 2>/dev/null
	elif ((at == COMP_CWORD)) && [[ $word == -* && $3 != -- ]]; then
		mapfile -t COMPREPLY < <(compgen -W \
			"$(sed -n 's/^  \(--[a-z-]*\) .*/\1/p' <<<"$help" | sort -u)" -- "$word")
	elif [[ ${COMP_WORDS[1]} == run ]]; then
		_command_offset "$at"
	fi
}

complete -o default -F _verbena verbena
