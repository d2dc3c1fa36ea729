// Takes a draft layer from a window to its first guess, and from each guess to the next, without the host.
// A chain is the guesses for one segment of the window. Grid: one work-group.
#include "picks.h"

typedef struct {
    uint row;      // of the window: the last before the segment's drafts
    uint choice;   // that was made after that row. Those after its drafts follow
    uint drafted;
} Chain;

// Writes the row that follows `last`, and the same as attention sees it: without the pages before the last `reach`
// positions. A table has so many `entries`.
INLINE void follow(global Row *row, global Row *seen, Row last, uint token, global const uint *pages, uint entries,
                   uint reach) {
    uint position = last.position + 1, page = pages[last.table + SMALLER(position / PAGE, entries - 1)];
    uint hidden = (LARGER(position, reach) - reach) / PAGE;
    *row = (Row){token, position, last.table, page * PAGE + position % PAGE, last.rope_position + 1};
    *seen = (Row){token, position - hidden * PAGE, last.table + hidden, 0, last.rope_position + 1};
}

// Starts each chain at the first token that was chosen and is no draft. A wild token, which the host will refuse, is
// only kept within the `vocabulary`.
WG_KERNEL void begin(global Row *rows, global Row *seen, global uint *made, global const Chain *chains,
                     global const Row *window, global const Choice *choices, global const uint *pages,
                     global const uint *live, uint entries, uint reach, uint vocabulary) {
    ROLLED for (uint i = LOCAL_ID; i < *live; i += WG_SIZE) {
        Chain chain = chains[i];
        uint stood = 0, token = choices[chain.choice].chosen.token;
        ROLLED while (stood < chain.drafted && token == window[chain.row + stood + 1].token)
            token = choices[chain.choice + ++stood].chosen.token;
        follow(rows + i, seen + i, window[chain.row + stood], SMALLER(token, vocabulary - 1), pages, entries, reach);
        made[i] = 0;
    }
}

// Appends each chain's guess to `guesses`, [chain][JOB_ROWS], and goes on from it. The layer chose among `vocabulary`
// logits, which stand for the tokens `ids`, unless that is null. A choice beyond them is noted as NO_TOKEN.
WG_KERNEL void advance(global Row *rows, global Row *seen, global uint *made, global Scored *guesses,
                       global const Choice *choices, global const uint *ids, global const uint *pages,
                       global const uint *live, uint entries, uint reach, uint vocabulary) {
    ROLLED for (uint i = LOCAL_ID; i < *live; i += WG_SIZE) {
        Scored guess = choices[i].chosen;
        uint index = SMALLER(guess.token, vocabulary - 1), token = ids ? ids[index] : index;
        guesses[i * JOB_ROWS + made[i]++] = (Scored){guess.token < vocabulary ? token : NO_TOKEN, guess.value};
        follow(rows + i, seen + i, rows[i], token, pages, entries, reach);
    }
}
