"""The words that `replies.py` looks for. Names and statuses are in lower case, with no separators."""

import re


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.VERBOSE)


# Statuses.

FAILED = _set("""
    failed fail failure error errored declined rejected refused denied undelivered unsuccessful timeout timedout
    notfound unauthorized forbidden partial partialsuccess insufficientfunds soldout
""")
FAILED_STATUS = _pattern(
    r"(?!not?[_-]) (?:[a-z]+[_-]){1,3} (?:failed|failure|error|declined|rejected|denied) | failed[_-][a-z_-]+"
)
QUEUED = _set("queued enqueued")
UNFINISHED = QUEUED | _set("""
    pending accepted received submitted processing inprogress notstarted started running cancelling canceling deleting
    cancellationrequested pendingcancel pendingcancellation requiresaction requirespaymentmethod requiresconfirmation
    payeractionrequired redirectshopper challengeshopper identifyshopper presenttoshopper
""")
CALLED_OFF = _set("cancelled canceled expired voided")  # a failure only of a payment or a job, or in a report
DONE = _set("done succeeded success complete completed")

ASKED_FOR_BY = {
    "rejected": _set("reject deny decline"),
    "declined": _set("decline reject deny"),
    "denied": _set("deny reject decline"),
    "refused": _set("refuse reject decline"),
    "failed": _set("fail"),
    "accepted": _set("accept"),
    "received": _set("receive received"),
    "submitted": _set("submit"),
    "started": _set("start restart"),
    "inprogress": _set("start begin resume"),
    "requirespaymentmethod": _set("create"),
    "requiresconfirmation": _set("create"),
    "payeractionrequired": _set("create"),
    **dict.fromkeys(CALLED_OFF, _set("cancel void expire release revoke reverse stop abort")),
    "running": _set("start restart launch resume"),
}
"""A status, and the words in a tool's name or arguments that make it that tool's goal."""
CONSENT = _set("approve approved accept accepted attending")  # an argument that, if False, asks for a refusal
UNDONE = _set("cancelled canceled deleted removed refunded released reverted")
PAST = {"sent": "send", "paid": "pay"}

# Fields.

STATUS = _set("""
    status state resultcode outcome conclusion messagestatus smsstatus batchstatus jobstatus taskstatus
    provisioningstate
""")
EVENT = _set("type event eventtype")
FAILED_EVENT = _pattern(r"\w+ (?:\.\w+)* [._] (?:failed|denied|declined)")
PATHS = {
    "purchaseunits": ("payments", "captures"),
    "notificationitems": ("notificationrequestitem",),
    "batchheader": (),
    "properties": ("provisioningstate",),
}
"""Where PayPal, Adyen and Azure keep the status of the request itself."""
HTTP_STATUS = _set("status statuscode httpstatus httpstatuscode")
SUCCESS = _set("ok success succeeded successful issuccess")
EXIT_CODE = _set("returncode exitcode exitstatus")
ERROR_FIELD = _pattern(r"""
    (?:is|has|function)?errors? | \w*usererrors | validationerrors | err | exception | err(?:or)?(?:code|messages?|msg)
    | failed(?:(?:entry|record|put)?count)? | failures? | lastpaymenterror | unsuccessful | unprocesseditems
""")
NO_ERROR = _set("0 ok none null false success noerror noerrors") | {""}

ENVELOPES = _set("""
    data result results response responses body payload output message detail text content structuredcontent
    responsemetadata
""")
BOOKKEEPING = _pattern(r"""
    \w*(?:id|ids|ref|reference|url|uri|links?|edat|timestamp|time) (?<!paid)(?<!valid) | status\w+ | (?:job|task)\w*
    | type | code | reason | msg | href | location | token | key | handle | ticket | eta | retryafter | progress
    | position | queue\w* | accepted | meta | metadata | extensions | annotations | headers | jsonrpc | warnings
    | amount | currency
""")
OWN_ID = _pattern(r"(?!request|trace|correlation|clientmutation)\w*id")
JOB = _pattern(r"job|task|operation")
REQUESTS = _set("payment paymentintent charge refund capture transfer payout transaction job operation")
REQUEST_FIELDS = _set("resultcode pspreference statusdetails statusurl messagingservicesid")

FOUND = _set("found exists")
COUNTS = _set("count total totalcount totalresults totalsize size")
LISTS = _set("items records results data value")
PAGING = _pattern(r"""
    object | kind | url | links? | ok | success | status | meta | metadata | responsemetadata | pagination | pageinfo
    | limit | offset | (?:per)?page\w* | \w*count | total\w* | size | hasmore | \w*cursor | query | requestid | took
""")

# Text.

ONE_WORD = _pattern(r"[a-z]+(?:[_ -][a-z]+){0,2}[.!]*\s*")
ERROR_CLASS = re.compile(r"(?:Error|Exception|Failure)(?:Response|Result)?$|^Err$")
ERROR_TEXT = _pattern(r"""
    [\W_]{0,4}? (?:
        [❌🚫⛔]
      | (?: error | err | failure | failed | exception | fatal ) \** \s*
        (?: $ | [:!\](\n] | \.(?!\w) | [-\u2013\u2014]\s )
      | (?: error | failed ) \s+ (?:
            \#?\d+ \s* (?: $ | [:(.-] ) | [45]\d\d\b
          | (?! (?:handling|logging|reporting|tracking|monitoring|billing|booking) \b [^:]*$ ) \w+ing\b
          | (?: to | in | on | at | for | from | with | while | when | during | because | due | after | code
              | occurred )\b )
      | (?-i: [\w.]* [a-zA-Z] (?:Error|Exception) ) (?: $ | [:(] )
      | traceback \s \(most
      | (?: an? \s (?:\w+\s)? | there \s was \s an? \s ) (?: error | exception | problem ) \s
        (?: occurred | has \s occurred | while | when | \w+ing\b )
      | something \s went \s wrong | sorry [,.!] | internal \s (?:server\s)? error
      | (?: (?:i|we) \s )?
        (?: could \s? n[o']t | can \s? not | can't | (?:(?:was|were|am|are) \s )? unable \s to ) \s \w
      | invalid \s (?! .* \b (?: removed | deleted | skipped | cleared | fixed | purged ) \b )
      | (?: unexpected | unknown | unhandled ) \s (?: error | exception ) | no \s (?:\w+\s){1,2} available
      | insufficient \s | (?: permission | access ) \s denied
      | (?: unauthori[sz]ed | forbidden | denied | declined | rejected | refused ) \s* [:.!]
      | not \s (?: found | allowed | authori[sz]ed | permitted ) \b | no \s such \s
      | http (?:/[\d.]+)? \s (?:error\s)? [45]\d\d \b
      | [45]\d\d \s (?: (?:client|server) \s error | bad | unauth | forbid | not \s | internal | service | gateway )
      | (?! no \s | 0 \s | none | nothing ) (?: [\w\#'-]+ \s ){1,3}?
        (?<! \s0\s ) (?<! \sas\s ) (?<! \sto\s ) (?<! ed\s )
        (?: (?:was|has|is) \s )?
        (?: failed | error (?=:) | (?P<verb> declined ) | not \s found | does \s not \s exist | timed \s out
          | unsuccessful | limit \s exceeded | not \s (?: sent | saved | delivered | processed ) )
        (?: [.!]? \s* $ | [.,] \s | : \s* (?! \s | 0\b ) | \s (?: to | with | because | due ) \s )
    )
""")
UNFINISHED_TEXT = _pattern(r"""
    202 \s accepted
    | (?: [\w\#'-]+ \s ){0,5}? (?: (?:en)?queued | accepted \s for \s processing )
      (?: [.!]? \s* $ | [.,:] \s | \s (?: for | as | with | at | successfully ) \b | \s \( )
    | (?: pending | processing | in \s progress ) (?: \.\.\. | : \s )
""")
NOTHING = _pattern(r"""
    (?: null | none | false | absent | missing | unknown | nothing (?:\sfound)? | not[\s_-]?found )? \.? $
    | no \s (?:\w+\s){0,3}? (?: results? | match(?:es)? | records? | rows | found ) \b
""")
