/*
 * The handover between a program, its engine and a peer: src/core/engine.c and
 * shm_link_notify. The claim is that, when everything has come to rest, no frame is left unread.
 *
 * Each side's last store may wait in a store buffer, as on x86, until a fence or a system call.
 * Each -D option removes one safeguard, and must make the claim fail.
 */
#define ASLEEP 0
#define POLLED 1
#define SERVING 2

#define FRAMES 2
#define CALLS 2

byte attention = ASLEEP, changes;	/* as the process itself sees them */
byte shown = ASLEEP, shown_changes;	/* as the peer does */
byte written, published, consumed;
bool bell, polled, locked, ticking;

#define attention_is_buffered (shown_changes != changes)

inline show_attention() { d_step { shown = attention; shown_changes = changes } }
inline lock() { atomic { !locked -> locked = true } }
inline unlock() { locked = false }

inline announce(value)
{
	d_step {
		if
		:: attention != value -> attention = value; changes++
		:: else
		fi
	}
}

/* A pass is bounded: it takes one frame. */
inline pass()
{
	d_step { worked = consumed < published; consumed = consumed + worked }
}

inline announce_sleep()
{
	announce(ASLEEP);
#ifndef NO_SLEEPER_FENCE
	show_attention();
#endif
#ifdef NO_LAST_PASS
	worked = false
#else
	pass()
#endif
}

inline hand_back()
{
	announce_sleep();
	/* Skipping the second pass stands for a backlog that is longer than FRAMES. */
	if
	:: worked -> pass()
	:: skip
	fi;
#ifndef NO_BELL_FOR_LEFTOVERS
	bell = bell || worked
#endif
}

active proctype store_buffers()
{
end:	do
	:: atomic { attention_is_buffered -> show_attention() }
	:: atomic { published < written -> published++ }
	od
}

active proctype peer()
{
	byte rung_for = 255, seen, seen_changes;
	bool has_news;

	do
	:: written < FRAMES || has_news ->
		if
		:: written < FRAMES -> written++; has_news = true
		:: has_news ->
#ifndef NO_PEER_FENCE
			published = written;
#endif
			has_news = false
		fi;
		d_step { seen = shown; seen_changes = shown_changes };
		/* It rings a polled process only if it happens to be waiting, so that is a choice. */
		if
		:: seen != SERVING && rung_for != seen_changes ->
			published = written; bell = true; rung_for = seen_changes
		:: seen != ASLEEP || rung_for == seen_changes
		fi
	:: else -> break
	od
}

/* It may stop calling at any moment. */
active proctype program()
{
	byte calls, before;
	bool worked;

	do
	:: calls < CALLS ->
		calls++;
		lock();
		if
		:: polled = true; pass()			/* poll */
		:: polled = false;				/* arm */
			if
			:: attention == POLLED -> hand_back()
			:: else
			fi
		:: before = attention;				/* linger */
			if
			:: before == ASLEEP -> announce(POLLED)
			:: else
			fi;
			pass();
			if
			:: before == ASLEEP -> hand_back()
			:: else
			fi
		fi;
		unlock()
	:: break
	od
}

active proctype engine()
{
	bool worked, rung;

	lock();
	do
	:: ticking = polled;
		if
		:: ticking -> announce(POLLED); worked = false
		:: else -> announce_sleep()
		fi;
		if
		:: !worked ->
			unlock();
			do
			:: if
				:: ticking -> polled = false
				:: else
				fi;
end_rest:			atomic { (bell || ticking) -> rung = bell; bell = false };
				if
				:: ticking && !rung && polled
				:: else -> break
				fi
			od;
			lock();
			if
			:: rung && attention == POLLED -> polled = false
			:: else
			fi
		:: else
		fi;
		if
		:: polled -> pass()
		:: else -> announce(SERVING); pass(); unlock(); lock()
		fi
	od
}

active proctype claim()
{
	timeout -> assert(consumed == FRAMES)
}
