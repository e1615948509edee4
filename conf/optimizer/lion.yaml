# Steps by the sign of the momentum. It wants about a tenth of AdamW's rate.
name: lion
