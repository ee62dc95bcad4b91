"""The currency signs that spreadsheets put beside an amount.

They are listed, since other letters beside a number, as in `5 M$`, `12 KGM` or `3.00 CR`, may change its value.
"""

import re

_SYMBOLS = r"[$£¥¢฿៛֏﷼\u20a0-\u20c0￠￡￥￦＄]"
_COUNTRIES = "US|U|CA|CAN|Can|C|AU|A|NZ|HK|SG|S|NT|R|MX|Mex|AR|CL|CO|COL|RD|TT|BZ|EC|N|J|JP|CN|GB|E"
_ISO_CODES = (
    "AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF CHF "
    "CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK "
    "HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL "
    "MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON "
    "RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX "
    "USD UYU UZS VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG"
)
_LOCAL_NAMES = (
    "kr Kr zł Kč Ft lei Lei kn KM TL Fr fr SFr Rs Rp RM RMB Ksh Bs Br S/ B/ р руб грн лв дин ден đ 円 元 원 ر.س د.إ"
)
_WORDS = "|".join(map(re.escape, sorted([*_ISO_CODES.split(), *_LOCAL_NAMES.split()], key=len, reverse=True)))
_FIRST_ONLY = r"[RQ](?=[\s\d(-])"  # the rand and the quetzal

SIGN = re.compile(rf"(?:{_COUNTRIES})?{_SYMBOLS}(?:\s?(?:US|CA|AU))?|(?:{_WORDS})\.?|{_FIRST_ONLY}")

_NARROWED = str.maketrans("￠￡￥￦＄", "¢£¥₩$", ".")
_SYNONYMS = {"US$": "$", "$US": "$", "USD": "$", "EUR": "€", "GBP": "£"}


def normalized(sign: str) -> str:
    """Return one form for all spellings of a currency, such as `kr` and `kr.`, or `US$` and `$`."""
    sign = "".join(sign.translate(_NARROWED).split())
    return _SYNONYMS.get(sign, sign)
